"""Copies a run's best rule into the package, without the run's settings, which hold its paths."""

import argparse

from metaopt.training import Checkpoint, Method, checkpoints

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run")
parser.add_argument("name")
chosen = parser.parse_args()

trained = Checkpoint.read(chosen.run)
method = Method(trained.rule())
method.layout = trained.layout
checkpoints.SHIPPED.mkdir(exist_ok=True)
path = checkpoints.SHIPPED / f"{chosen.name}.safetensors"
checkpoints.save(path, method, origin={"label": chosen.name}, updates=trained.contents["updates"])
print(path)
