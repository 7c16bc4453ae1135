"""Any `nn.Module` as the optimizee: MAML and ProtoNet tell tones apart with a recurrent network."""

import torch
from torch import nn

import metaopt
from metaopt.learners import ProtoNet
from metaopt.optimizers import SGD, Adam
from metaopt.tasks import DatasetEpisodes
from metaopt.training import Exam, Method, Start, Trainer, Truncated, compare


class Listener(nn.Module):
    def __init__(self, input_shape, outputs, width=16):
        super().__init__()
        self.gru = nn.GRU(input_shape[-1], width, batch_first=True)
        self.classifier = nn.Linear(width, outputs)

    def forward(self, sequences):
        return self.classifier(self.gru(sequences)[1][-1])


def tones(pitches=30, each=20):
    """A list of (inputs, class) is a data set too."""
    time = torch.arange(8.0).view(4, 2)
    return [((0.1 * n * time).cos() + 0.3 * torch.randn(4, 2), n) for n in range(pitches) for _ in range(each)]


def main(folder="outputs/own_network", updates=300):
    torch.manual_seed(0)
    task = DatasetEpisodes(tones(), network=Listener, ways=3, shots=2, queries=5)
    solvers = {"maml": Method(SGD(lr=0.5), Start(learned=True)), "protonet": ProtoNet()}
    trainer = Trainer(updates=updates, horizon=2, meta_batch=2)
    trainer.fit(task, solvers["maml"], Adam(lr=0.01), f"{folder}/maml", Truncated("query", "last", second_order=True))
    trainer.fit(task, solvers["protonet"], Adam(lr=0.01), f"{folder}/protonet")

    comparison = compare(Exam(task, "test", problems=50, steps=2), solvers, tuned=[])
    metaopt.save_run(folder, comparison, task="tones")
    return comparison.scores


if __name__ == "__main__":
    main()
