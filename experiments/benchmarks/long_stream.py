"""Time per step and peak memory of every method, on digits and on a stream ten times as long."""

import tempfile

from cba_lightning import compose, run
from cba_lightning.config.store import options


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        common = ("data=digits", "stream.batch_size=40", "wandb.mode=disabled", f"out={scratch}")
        run(compose(*common, "seed=1"))  # The first run in a process pays for one-off set-up.
        for method in options("method"):
            cells = []
            for epochs in (1, 10):
                result = run(compose(*common, f"method={method}", f"stream.epochs={epochs}"))
                milliseconds = 1000 * result.seconds["train"] / result.steps
                cells.append(f"{milliseconds:6.1f} ms {result.cost['peak_memory_mb']:5.0f} MB")
            print(f"{method:10}", *cells, sep="   ")


if __name__ == "__main__":
    main()
