"""Refuses typed settings that the command would pass over."""

from metaopt.cli.composing import CommandLine
from metaopt.errors import UserError

_METHOD = "optimizer", "learner", "start"


def check_all_read(line: CommandLine) -> None:
    def refuse(cause: str, sections: tuple[str, ...], remedy: str) -> None:
        if unread := sorted(key for key in line.given if key.partition(".")[0] in sections and line.get(key) != "none"):
            raise UserError(f"{cause}, so {unread[0]} would have no effect. {remedy}")

    if line.command != "train" and (line.get("checkpoint") or line.sweeps("checkpoint")):
        refuse("A checkpoint brings its own method", _METHOD, "Leave it out.")
    if "row.budget" in line.given:  # All rows of a paper get what was typed for some.
        return
    if line.command == "train":
        refuse("`train` compares with evaluation.baselines", ("optimizers",), "Set those instead.")
        if line.get("learner") and (line.get("start") == "pretrained" or line.get("start.pretrained")):
            refuse("A learner has no start", ("start",), "Give it a first embedding: pretraining.checkpoint=RUN.")
        return
    refuse(f"`{line.command}` trains nothing", ("init_from",), "Use checkpoint=RUN.")
    if line.command == "evaluate":
        refuse("`evaluate` scores one method", ("optimizers",), "Use `metaopt compare`.")
    else:
        remedy = "List what it should take, as in 'optimizers=[{name:adam,lr:0.1},RUN]'."
        refuse(f"`{line.command}` takes `optimizers` and a checkpoint", _METHOD, remedy)
