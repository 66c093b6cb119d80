# One Slurm job for each run. Near its time limit, or when pre-empted, it saves and is requeued.
defaults: [submitit_slurm, _self_]
timeout_min: 120
max_num_timeout: 20
signal_delay_s: 120
gpus_per_node: 1
cpus_per_task: 4
mem_gb: 16
additional_parameters:
  requeue: true
