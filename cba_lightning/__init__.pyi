from .adaptor import Adaptor as Adaptor
from .adaptor import BiasAdaptor as BiasAdaptor
from .config.composition import compose as compose
from .errors import UserError as UserError
from .export.classifier import load_classifier as load_classifier
from .learner import Learner as Learner
from .memory.policies import Offer as Offer
from .memory.policies import Policy as Policy
from .methods.base import Method as Method
from .methods.batches import Batch as Batch
from .methods.batches import Output as Output
from .methods.batches import Step as Step
from .methods.teacher import Teacher as Teacher
from .methods.traits import Traits as Traits
from .models.batchnorm import frozen_statistics as frozen_statistics
from .models.feature_heads import nearest_mean_classifier as nearest_mean_classifier
from .online.classifier import OnlineClassifier as OnlineClassifier
from .report.collect import load_results as load_results
from .runs.result import Result as Result
from .runs.result import load_result as load_result
from .stream.batches import Mix as Mix
from .stream.kinds import StreamKind as StreamKind
from .stream.kinds import Stretch as Stretch
from .stream.kinds import TrainingSet as TrainingSet
from .stream.tasks import Task as Task
from .training.runner import run as run

__version__: str
