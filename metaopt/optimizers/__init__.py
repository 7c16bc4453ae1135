"""Update rules, hand-designed and learned."""

from metaopt.optimizers.adadelta import Adadelta
from metaopt.optimizers.adagrad import Adagrad, RMSprop
from metaopt.optimizers.adam import Adam, AdamW
from metaopt.optimizers.base import RULES, Memory, Now, Rule, State, rule
from metaopt.optimizers.coordinatewise_lstm import CoordinatewiseLSTM
from metaopt.optimizers.grouped import Grouped
from metaopt.optimizers.lion import Lion
from metaopt.optimizers.lstm_gac import GlobalAveragingLSTM
from metaopt.optimizers.meta_lstm import MetaLSTM
from metaopt.optimizers.meta_sgd import MetaSGD
from metaopt.optimizers.mlp import PerParameterMLP
from metaopt.optimizers.muon import Muon
from metaopt.optimizers.newton import Newton
from metaopt.optimizers.ntm_bfgs import NTMBFGS
from metaopt.optimizers.radam import RAdam
from metaopt.optimizers.rnnprop import RNNprop
from metaopt.optimizers.schedule_free import ScheduleFree
from metaopt.optimizers.sgd import SGD, Momentum, Nesterov
from metaopt.optimizers.swats import SWATS, LocalSWATS

__all__ = [
    "NTMBFGS",
    "RULES",
    "SGD",
    "SWATS",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "CoordinatewiseLSTM",
    "GlobalAveragingLSTM",
    "Grouped",
    "Lion",
    "LocalSWATS",
    "Memory",
    "MetaLSTM",
    "MetaSGD",
    "Momentum",
    "Muon",
    "Nesterov",
    "Newton",
    "Now",
    "PerParameterMLP",
    "RAdam",
    "RMSprop",
    "RNNprop",
    "Rule",
    "ScheduleFree",
    "State",
    "rule",
]
