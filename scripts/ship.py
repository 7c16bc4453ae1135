"""Copies a run's best rule into the package, without the run's settings, which hold its paths."""

import argparse

from metaopt.training import Checkpoint, Method, checkpoints

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run")
parser.add_argument("name")
parser.add_argument("--lr", type=float, help="a base rate other than that of meta-training")
chosen = parser.parse_args()

trained = Checkpoint.read(chosen.run)
method = Method(trained.rule() if chosen.lr is None else trained.rule().adjusted(lr=chosen.lr))
method.layout = trained.layout
checkpoints.SHIPPED.mkdir(exist_ok=True)
path = checkpoints.SHIPPED / f"{chosen.name}.safetensors"
checkpoints.save(path, method, origin={"label": chosen.name}, updates=trained.contents["updates"])
print(path)
