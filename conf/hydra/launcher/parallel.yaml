# Jobs side by side on this machine. Cores are divided among them, and GPUs dealt in turn.
defaults: [joblib, _self_]
n_jobs: 0 # two for each GPU; without one, one for every four cores and at least two
batch_size: 1
pre_dispatch: n_jobs
