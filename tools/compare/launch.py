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
        job_file = Path(scratch, "job.json")
        answers_file = Path(scratch, "answers.json")
        job_file.write_text(json.dumps(job))
        done = subprocess.run(
            [python, Path(__file__).with_name("reference.py"), job_file, answers_file],
            env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        if done.returncode:
            raise FastDeployVLError(f"the reference failed:\n{done.stderr.decode(errors='replace')[-2000:]}")
        return json.loads(answers_file.read_text())
