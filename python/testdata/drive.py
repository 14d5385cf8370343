"""Uses rollmill.load as a notebook would, in a folder whose config names no tasks."""

import os
import sys

import rollmill

rows = ({"id": f"n{n}", "prompt": f"Say {n} 😀", "answer": str(n)} for n in range(4))
shared = {"backend.checkpoint_dir": "checkpoints"} if sys.argv[1:] == ["launch"] else {}
project = rollmill.load(
    "train.toml",
    {"training": {"max_steps": 3}, "backend.sim.replies": ["0", "1", "2", "3"], **shared},
    tasks=rows,
    eval_tasks={"val": [{"prompt": "Say 1", "answer": "1"}]},
)

if sys.argv[1:] == ["launch"]:
    print("launched", project.launch(os.environ["NATS_URL"]))
    sys.exit()

assert "Say" in project.check()
run = project.train()
assert run.info["status"] == "done"
assert [step["step"] for step in run.steps] == [0, 1, 2]
assert {row["task"] for row in run.rollouts} == {"n0", "n1", "n2", "n3"}
assert sorted(row["step"] for row in run.evals) == [0, 3]  # Rows come in the order that evals finish.

for settings, tasks, message in [
    ({"training.max_step": 1}, [{"prompt": "p", "answer": "1"}], "did you mean max_steps"),
    ({}, [{"prompt": "p", "answer": "1"}, {"prompt": "p"}], ':2: grader "exact": no "answer"'),
    ({}, [{"prompt": "p"}, {"prompt": object()}], "row 2: JSON has no form"),
]:
    try:
        rollmill.load("train.toml", settings, tasks=tasks).train()
    except rollmill.ConfigError as error:
        assert message in str(error), error
    else:
        raise AssertionError(f"no error for {message}")
