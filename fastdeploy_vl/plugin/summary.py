"""How a worker runs its model, as one line of its log. Imports no FastDeploy."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

_PREFIX = "fastdeploy_vl runs with "


@dataclass(frozen=True)
class WorkerSummary:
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
        for line in worker_log(log_folder):
            if line.startswith(_PREFIX):
                return cls(**json.loads(line.removeprefix(_PREFIX)))
        return None

    def __str__(self) -> str:
        used = {
            "our attention": self.own_attention,
            "our experts": self.own_experts,
            "CUDA graphs": self.cuda_graphs,
            "prefix cache": self.prefix_cache,
        }
        parts = [f"{self.ranks} x {self.gpu}", self.dtype, self.quantization]
        return ", ".join(filter(None, [*parts, *(name for name, on in used.items() if on)]))


def worker_log(log_folder: Path) -> list[str]:
    """The lines of all ranks."""
    paths = sorted(log_folder.rglob("workerlog.*"))
    return [line for path in paths for line in path.read_text(errors="replace").splitlines()]
