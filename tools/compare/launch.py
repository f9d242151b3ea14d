"""Runs reference.py in the authors' interpreter, offline."""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from fastdeploy_vl import FastDeployVLError


def reference_answers(python: str, job: dict[str, Any]) -> Any:
    with tempfile.TemporaryDirectory() as scratch:
        asked, answered = Path(scratch, "job.json"), Path(scratch, "answers.json")
        asked.write_text(json.dumps(job))
        done = subprocess.run(
            [python, Path(__file__).with_name("reference.py"), asked, answered],
            env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        if done.returncode:
            raise FastDeployVLError(f"the reference failed:\n{done.stderr.decode(errors='replace')[-2000:]}")
        return json.loads(answered.read_text())
