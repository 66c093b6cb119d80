"""Times a run that fills the feature cache, and then runs that find it filled.

Each is a whole process, from its start to its exit. Overrides on the command line are passed on.
"""

import subprocess
import sys
import tempfile
import time

SETTINGS = ("experiment=pretrained", "data=cifar100")
RUNS = ("method=slda", "method=slda seed=1", "method=er_cba buffer=500")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "cba_lightning", *SETTINGS, "wandb.mode=disabled"]
        command += [f"data.cache={folder}/cache", f"out={folder}/runs", *sys.argv[1:]]
        subprocess.run([*command, "--prepare"], check=True)  # Decoding is not what is timed.
        for settings in RUNS:
            start = time.perf_counter()
            subprocess.run([*command, *settings.split()], check=True, capture_output=True)
            print(f"{settings}: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
