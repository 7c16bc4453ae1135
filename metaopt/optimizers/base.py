"""What every update rule is: a pure step over rows of flat parameters."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple, Self, dataclass_transform

import pydantic
import torch
from torch import Tensor, nn

from metaopt.arguments import NonNegative, Positive, Share, check_defaults, checked_fields, register
from metaopt.errors import UserError
from metaopt.optimizees.layout import Layout
from metaopt.optimizers import schedules
from metaopt.optimizers.arithmetic import Value, is_set, plus_scaled, root

Memory = dict[str, Tensor]
Hessian = Callable[[], Tensor]
Scope = Literal["coordinate", "tensor", "model"]

RULES: dict[str, type["Rule"]] = {}


class State(NamedTuple):
    """All that a rule knows. Every tensor has the row axis first."""

    params: Tensor  # [rows, P]
    memory: Memory
    step: Tensor  # [rows, 1]: steps taken
    horizon: Tensor  # [rows, 1]: steps planned
    layout: Layout

    def map(self, change: Callable[[Tensor], Tensor]) -> "State":
        memory = {name: change(value) for name, value in self.memory.items()}
        return State(change(self.params), memory, change(self.step), change(self.horizon), self.layout)


class Now(NamedTuple):
    """The inputs of one update, with clipping, weight decay and the schedule already applied."""

    params: Tensor
    grad: Tensor
    lr: Value
    before: State
    loss: Tensor | None  # [rows]
    hessian: Hessian | None  # Computes [rows, P, P].

    @property
    def t(self) -> Tensor:
        """The number of this step, from 1, as [rows, 1]."""
        return (self.before.step + 1).to(self.params.dtype)

    @property
    def plain_t(self) -> Value:
        """`t`, as a plain number if the rows are on a CPU and agree. Arithmetic on that is far cheaper."""
        step = self.before.step
        if not step.is_cpu:
            return self.t
        first, last = (step.item(),) * 2 if step.numel() == 1 else (x.item() for x in step.aminmax())
        return first + 1 if first == last else self.t


@dataclass_transform(kw_only_default=True, eq_default=False)
def rule[R: type[Rule]](name: str) -> Callable[[R], R]:
    """Makes a class's annotated fields its checked arguments, and registers it for configs and checkpoints."""
    return partial(register, RULES, name)


@checked_fields
class Rule(nn.Module):
    """The base of all rules. A subclass writes `update`, and `remember` if it keeps anything between steps.

    Every rule takes these arguments, applied in this order:

    - `clip_value`, `clip_norm`: limit each element of a row's gradient, or its length.
    - `l2`: g ← g + λ·θ, the gradient of the penalty (λ/2)·‖θ‖². This is `weight_decay` in `torch.optim.Adam`.
    - `warmup`, `decay`, `decay_share`: the schedule of `lr`; see `schedules`.
    - `weight_decay`: θ ← (1 − η·λ)·θ, apart from the gradient, as in `torch.optim.AdamW`.
    - `learn`: the names of hyperparameters to meta-learn, starting from their given values.
    """

    lr: NonNegative = 1e-3
    clip_value: Positive | None = None
    clip_norm: Positive | None = None
    l2: NonNegative = 0.0
    warmup: schedules.Warmup = 0
    decay: schedules.Decay = "none"
    decay_share: Share = 1.0
    weight_decay: NonNegative = 0.0
    learn: tuple[str, ...] = ()

    name: ClassVar[str]
    couples: ClassVar[Scope] = "coordinate"  # The widest set of weights that one update mixes.
    tunable = True  # Whether comparisons tune its rate; a learned rule has set its own.
    no_derivative = ""  # Why second derivatives through it are of no use, if so.
    rowwise: ClassVar[bool] = False  # Whether its own meta-parameters may have a leading axis of rows.
    open_ended: ClassVar[bool] = False  # Whether `TorchOptimizer` may leave out its `decay` when given no horizon.
    in_place = False  # Set by a caller that needs neither the old state nor a derivative: `update` may overwrite it.
    one_way = False  # The same, by a caller that does need a derivative. Only what autograd does not keep may go.
    averages: ClassVar[tuple[str, ...]] = ("beta1", "beta2", "momentum", "rho")  # These lie in (0, 1).
    thresholds: ClassVar[tuple[str, ...]] = ()  # Hyperparameters with no derivative, such as those that pick a branch.

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)  # With its parent's, its checkpoints would load as that.

    def __post_init__(self) -> None:
        super().__init__()
        check_defaults(self, "@rule")
        self._check_warmup()
        self.learned = nn.ParameterDict({name: self._unconstrained(name) for name in self.learn})

    def remember(self, params: Tensor, layout: Layout) -> Memory:
        """The memory before the first step."""
        return {}

    def update(self, now: Now, memory: Memory) -> tuple[Tensor, Memory]:
        """The new parameters and memory."""
        raise NotImplementedError

    def solution(self, state: State) -> Tensor:
        """The weights to score."""
        return state.params

    def observe(self, state: State) -> dict[str, Tensor]:
        """Figures [rows] worth reporting about a finished run."""
        return {}

    def trace(self, state: State) -> dict[str, Tensor]:
        """Figures [rows] worth plotting against the step."""
        return {}

    def bind(self, layout: Layout) -> None:
        """Creates the meta-parameters whose shapes depend on the optimizee. A second call changes nothing."""

    def check_schedule(self, horizon: int | None) -> None:
        self._check_warmup()
        if horizon is None and self.decay != "none":
            raise UserError(f"decay={self.decay} needs the number of steps. Pass `horizon`.")

    def init(self, params: Tensor, layout: Layout | None = None, horizon: int | None = None) -> State:
        self.check_schedule(horizon)
        layout = layout or Layout({"params": (params.shape[1],)})
        step = torch.zeros(len(params), 1, dtype=torch.int64, device=params.device)
        return State(params, self.remember(params, layout), step, step + (horizon or 0), layout)

    def forward(
        self, state: State, grad: Tensor, loss: Tensor | None = None, hessian: Hessian | None = None, rate: Value = 1.0
    ) -> State:
        """One step, given each row's gradient of its own loss. `rate` multiplies `lr`."""
        self = self.current()
        params, lr = state.params, self.lr * rate if isinstance(rate, Tensor) or rate != 1 else self.lr
        if self.clip_value is not None:
            grad = grad.clamp(-self.clip_value, self.clip_value)
        if self.clip_norm is not None:
            grad = grad * (self.clip_norm / (root(grad.square().sum(1, keepdim=True)) + 1e-6)).clamp(max=1)
        if is_set(self.l2):
            grad = plus_scaled(grad, self.l2, params)
        if self.warmup:
            lr = lr * schedules.warmup(self.warmup, (state.step + 1).to(params.dtype), getattr(self, "beta2", 0.0))
        if self.decay != "none":
            lr = lr * schedules.decay(self.decay, self.decay_share, state.step.to(params.dtype) / state.horizon)
        if is_set(self.weight_decay):
            params = self.shrink(params, lr)
        params, memory = self.update(Now(params, grad, lr, state, loss, hessian), state.memory)
        return State(params, memory, state.step + 1, state.horizon, state.layout)

    def shrink(self, params: Tensor, lr: Value) -> Tensor:
        return params * (1 - lr * self.weight_decay)

    @property
    def scope(self) -> Scope:
        return self.couples if self.clip_norm is None else "model"

    @property
    def built_in(self) -> bool:
        """Only such a rule is stepped `in_place`. A user's subclass may read the old state after its base's update."""
        return type(self).__module__.startswith("metaopt.")

    def arguments(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def replace(self, **values: Any) -> Self:
        """A view with other hyperparameters, which may be tensors [rows, 1]. Meta-parameters stay shared."""
        view = object.__new__(type(self))
        learn = self.learn and tuple(name for name in self.learn if name not in values)
        view.__dict__.update(self.__dict__, **{"learn": learn} | values)
        return view

    def adjusted(self, origin: str, /, **values: Any) -> Self:
        """As `replace`, for plain values, which must pass the constructor's checks. An error names their `origin`."""
        for name, value in values.items():
            try:
                if value is not getattr(self, name):
                    values[name] = pydantic.TypeAdapter(self.__dataclass_fields__[name].type).validate_python(value)
            except pydantic.ValidationError as error:
                wanted = error.errors()[0]["msg"].replace("Input", "It")
                raise UserError(f"{self.name} cannot take {name}={value!r} from {origin}. {wanted}.") from None
        return self.replace(**values)

    def current(self) -> Self:
        """A view in which meta-learned hyperparameters have their present values."""
        if not self.learn:
            return self
        raw = {name: x[:, None] if (x := self.learned[name]).ndim else x for name in self.learn}
        return self.replace(**{name: x.sigmoid() if name in self.averages else x.exp() for name, x in raw.items()})

    def hyperparameter(self, name: str) -> float:
        """The value of a hyperparameter that may be tuned or learned."""
        numbers = {key: value for key, value in self.arguments().items() if isinstance(value, float)}
        if name not in numbers:
            raise UserError(
                f"{self.name} has no hyperparameter '{name}' with a value. Choose from: {', '.join(numbers)}."
            )
        return numbers[name]

    def _check_warmup(self) -> None:
        if isinstance(self.warmup, str) and not hasattr(self, "beta2"):
            raise UserError(f"warmup={self.warmup} needs a beta2, which {self.name} lacks. Give a number of steps.")

    def _unconstrained(self, name: str) -> nn.Parameter:
        """Learning the logarithm, or the logit, keeps a hyperparameter in its range."""
        value = torch.tensor(self.hyperparameter(name))
        if name in self.thresholds:
            raise UserError(f"{self.name} cannot learn {name}: no derivative reaches it. Tune it.")
        if value == 0:
            raise UserError(f"{self.name} cannot learn {name} from 0. Give it a positive starting value.")
        return nn.Parameter(value.logit() if name in self.averages else value.log())

    def __repr__(self) -> str:
        """The call that builds the rule, without the arguments that have their defaults."""
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        changed = {name: x for name, x in self.arguments().items() if isinstance(x, Tensor) or x != defaults[name]}
        return f"{type(self).__name__}({', '.join(f'{name}={x!r}' for name, x in changed.items())})"
