import math
from types import SimpleNamespace

import pytest

from tools.compare.verdict import judge

PROMPT = [1, 2, 3]
STEPS = [{7: -0.7, 8: -0.7005}, {9: -0.1, 7: -3.0}]
REPLY = SimpleNamespace(prompt_token_ids=PROMPT, token_ids=[7, 9], logprobs=STEPS)


@pytest.mark.parametrize(
    ("prompt", "steps", "passed", "said"),
    [
        (PROMPT, STEPS, True, "2 of 2 equal"),
        (
            PROMPT,
            [{7: -0.7005, 8: -0.7}, STEPS[1]],
            True,
            "prefers 8 to 7 by 5.0e-04",
        ),
        (PROMPT, [STEPS[0] | {4: -0.2}, STEPS[1]], False, "prefers 4 to 7 by 5.0e-01"),
        (PROMPT, [STEPS[0], {9: -0.1, 7: -3.01}], False, "difference: 1.0e-02"),
        (PROMPT, [STEPS[0], {9: -0.1, 7: math.nan}], False, "difference: nan"),
        (PROMPT, STEPS[:1], False, "stopped after 1"),
        ([1, 5, 3], STEPS, False, "differ at 1: ours 2, reference 5"),
        ([*PROMPT, 4], STEPS, False, "differ at 3: ours None, reference 4"),
    ],
)
def test_only_agreement_and_near_ties_pass(prompt, steps, passed, said):
    verdict = judge(REPLY, prompt, steps, 1e-3)
    assert verdict.passed == passed
    assert said in "\n".join(verdict.lines)
