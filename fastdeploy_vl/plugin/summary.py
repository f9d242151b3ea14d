"""Writes and reads the line of a worker's log that says how it runs its model. Imports no FastDeploy."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

_PREFIX = "fastdeploy_vl runs with "


@dataclass(frozen=True)
class WorkerSummary:
    """The GPUs, number formats and kernels that a worker has ended up with."""

    gpu: str
    ranks: int
    dtype: str
    quantization: str | None
    own_attention: bool
    own_experts: bool
    cuda_graphs: bool
    prefix_cache: bool

    def log(self) -> None:
        print(_PREFIX + json.dumps(asdict(self)), flush=True)

    @classmethod
    def read(cls, log_folder: Path) -> "WorkerSummary | None":
        """Returns the first summary in the workers' logs, if there is one."""
        for line in worker_log(log_folder):
            if line.startswith(_PREFIX):
                return cls(**json.loads(line.removeprefix(_PREFIX)))
        return None

    def __str__(self) -> str:
        parts = [f"{self.ranks} x {self.gpu}", self.dtype]
        if self.quantization:
            parts.append(self.quantization)
        features = {
            "our attention": self.own_attention,
            "our experts": self.own_experts,
            "CUDA graphs": self.cuda_graphs,
            "prefix cache": self.prefix_cache,
        }
        parts += [name for name, is_used in features.items() if is_used]
        return ", ".join(parts)


def worker_log(log_folder: Path) -> list[str]:
    """Returns the lines of all ranks' logs."""
    lines = []
    for path in sorted(log_folder.rglob("workerlog.*")):
        lines += path.read_text(errors="replace").splitlines()
    return lines
