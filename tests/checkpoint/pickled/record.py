"""Writes the files of this folder. Needs torch."""

from pathlib import Path

import torch

grid = torch.arange(24, dtype=torch.float32).reshape(4, 6)
state = torch.nn.Module().state_dict()  # an OrderedDict with torch's _metadata
state.update(
    odd=torch.tensor([True, False, True]),  # leaves the legacy format's next storage unaligned
    float32=grid,
    tied=grid,
    transposed=grid.T,
    window=grid[1:3, 2::2],
    repeated=grid[2].expand(3, 6),
    scalar=grid[3, 1],
    empty=grid[4:],
    float16=grid.half(),
    bfloat16=grid.bfloat16()[1:],
    parameter=torch.nn.Parameter(grid + 1),
    position_ids=torch.arange(5).expand(1, 5),
)
here = Path(__file__).parent
torch.save(state, here / "zip.bin")
torch.save(state, here / "legacy.bin", _use_new_zipfile_serialization=False)
torch.save({"other": -grid}, here / "other.bin", pickle_protocol=4)
torch.save({"model": state, "step": 3}, here / "nested.bin")
