import gc
import weakref

from lightning import Callback

from cba_lightning import compose, run


def test_a_finished_run_is_freed_before_the_next_one_trains(tiny):
    modules, alive = [], []

    class Watcher(Callback):
        def on_train_start(self, trainer, module):
            alive.append([earlier() is not None for earlier in modules])
            modules.append(weakref.ref(module.learner))

    gc.disable()  # Otherwise a collection could come at the right time by chance.
    try:
        for seed in range(2):
            run(compose(*tiny, f"seed={seed}"), Watcher())
    finally:
        gc.enable()
    assert alive == [[], [False]]
