# wandb sweep docs/examples/wandb-sweep.yaml, then wandb agent with the id that it prints
method: grid
metric:
  name: acc
  goal: maximize
parameters:
  optimizer.lr:
    values: [0.01, 0.03, 0.1]
  seed:
    values: [0, 1, 2]
program: cba_lightning
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - data=digits
  - data.validation=0.2
  - out=tuning
  - ${args_no_hyphens}
