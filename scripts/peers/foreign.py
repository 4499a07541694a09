"""Installing the peers, and running one of them in isolation."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
from job import Job, Setting
from outcome import Outcome, Stopped

from psbench.data.dataset import Dataset
from psbench.data.metrics import auc

HERE = Path(__file__).resolve().parent
_REPORTED = ("torch", "fbgemm-gpu-cpu", "torchrec", "ray", "paddlepaddle", "vowpalwabbit", "numpy")
versions: dict[str, dict[str, str]] = {}  # by environment, of those that were used


@cache
def python_of(environment: str) -> Path:
    """Installs the environment's requirements first, if they have changed."""
    folder = Path(os.environ["PEERS_ENV"], environment).resolve()
    python, stamp = folder / "bin" / "python", folder / "installed.txt"
    pip, wanted = [python, "-I", "-m", "pip"], sorted(HERE.glob(f"requirements-{environment}*.txt"))
    text = "".join(file.read_text() for file in wanted)
    if not stamp.exists() or stamp.read_text() != text:
        print(f"Installing the {environment} peers into {folder}", file=sys.stderr)
        installs = [
            [*pip, "install", *["--no-deps"] * file.stem.endswith("-alone"), "-qr", file]
            for file in wanted
        ]
        for command in ([sys.executable, "-m", "venv", folder], *installs):
            if subprocess.run(command, stdout=sys.stderr, check=False).returncode:
                raise Stopped(f"the {environment} peers could not be installed")
        stamp.write_text(text)
    listing = json.loads(subprocess.check_output([*pip, "list", "--format=json"]))
    found = {package["name"].replace("_", "-"): package["version"] for package in listing}
    versions[environment] = {name: found[name] for name in _REPORTED if name in found}
    return python


def train(environment: str, script: str, job: Job, settings: list[Setting]) -> list[Outcome]:
    """One start of the peer, which trains once for each setting and leaves nothing running."""
    for old in job.folder.glob("result-*.npz"):
        old.unlink()
    arguments = [job.folder, str(job.samples), str(job.seed), json.dumps(settings)]
    run = subprocess.run(
        [HERE / "isolated", python_of(environment), HERE / script, *arguments],
        env=os.environ | dict.fromkeys(("HOME", "RAY_TMPDIR"), str(job.folder)),  # for litter
        cwd=job.folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    if run.returncode:
        print(run.stdout[-4000:], file=sys.stderr)
        last_line = run.stdout.strip().rpartition("\n")[2][:200]
        killed = run.returncode in (-9, 137)
        raise Stopped(f"{script}: {'out of time or memory' if killed else last_line}")
    return [_outcome(job, job.folder / f"result-{n}.npz") for n in range(len(settings))]


def _outcome(job: Job, path: Path) -> Outcome:
    with np.load(path, allow_pickle=False) as result:
        speed, outputs = job.samples / float(result["seconds"]), result["outputs"]
    if outputs.ndim > 1:  # a kernel's pooled rows, not a model's logits
        return Outcome(samples_per_s=speed, norm=float(np.linalg.norm(outputs)))
    return Outcome(samples_per_s=speed, auc=auc(Dataset.open(job.folder).test.labels, outputs))
