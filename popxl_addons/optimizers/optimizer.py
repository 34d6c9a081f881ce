"""What all optimisers share: settings per parameter, state, hooks and placement."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, ClassVar, TypeAlias, cast

import popxl
from popxl import ReplicaGrouping, Tensor, ops
from popxl.editing import set_role
from popxl.ops.utils import check_in_graph
from popxl.tensor import Variable
from popxl_addons._shared import abridged, checked_dtype, place_of
from popxl_addons.dot_tree import Named, flattened
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.optimizers import loss_scaling as scaling
from popxl_addons.optimizers.homes import Homes
from popxl_addons.optimizers.jobs import Job, run_jobs
from popxl_addons.optimizers.layout import Layout
from popxl_addons.optimizers.location import Location, Offload, checked_offload
from popxl_addons.optimizers.loss_scaling import AutomaticLossScaling, DynamicLossScaling, LossScaling
from popxl_addons.optimizers.master_weights import MASTER, needs_master, updating
from popxl_addons.optimizers.parameter import Hook, Parameter, scalar_factory, scalar_on, storages_of
from popxl_addons.optimizers.settings import (
    Number,
    Selector,
    Settings,
    checked_number,
    is_number,
    selected,
)
from popxl_addons.optimizers.storage import Storage
from popxl_addons.transforms.backprop import check_fits_loss
from popxl_addons.transforms.repeat_graph import only_if
from popxl_addons.variable_factory import NamedVariableFactories, VariableFactory

# The state of one parameter: for each name, the dtype of a tensor like the weight, or None for a counter.
Slots: TypeAlias = dict[str, popxl.dtype | None]

_lasting_writes = partial(popxl.editing.lasting_writes, "the optimiser step")


class Optimizer(ABC):
    """Updates a tree of parameters. A subclass gives `slots` and `update`.

    Args:
        parameters: Tensors, or the factories that make them, by name.
        settings: The hyperparameters and switches of the update rule.
        overrides: Other settings for some parameters. A key is a glob over dotted names, a tuple of them, or a
            function of the name and shape. Later entries win. `lr_scale` multiplies the learning rate.
        hooks: They change the gradients, in order, after loss scaling is undone.
        tunable: The settings that are kept in variables, for `set` to change. The others are constants.
        loss_scaling: What the gradients come multiplied by. With `"dynamic"` or a `DynamicLossScaling` that is a
            variable which follows their overflows, and a step that overflowed is skipped.
        maximize: Climb the gradients instead. They are negated before the hooks and weight decay.
        master_weights: Update a float32 copy of each float16 or bfloat16 weight, and round the weight from that.
        replica_groupings: By name, for tensors that are not variables, and so do not know their grouping.
        independent_groups: Each replica group's value is a parameter of its own, whose norms span no other group.
        offload: Keep the state off the chip: `"remote"`, `"sharded"` over the replicas as well, or at a `Location`.
            The gradients are reduced as without it, by `reduce_over_replicas` or before the step.
        chunk_elements: How many elements of offloaded parameters an IPU updates at a time.

    Attributes:
        elementwise: Whether `update` may be given a flat chunk of a parameter. A subclass sets it.
        norms: How often such an `update` calls `squared_norm`. No argument of one may depend on another's result.
    """

    elementwise: ClassVar[bool] = False
    norms: ClassVar[int] = 0

    def __init__(
        self,
        parameters: Named,
        settings: Settings,
        *,
        overrides: Mapping[Selector, Settings] | None = None,
        hooks: Iterable[Hook] = (),
        tunable: Collection[str] = ("lr",),
        loss_scaling: LossScaling = 1.0,
        maximize: bool = False,
        master_weights: bool = False,
        replica_groupings: Named | None = None,
        independent_groups: bool = False,
        offload: Offload = None,
        chunk_elements: int = 2**20,
    ) -> None:
        self._parameters = flattened(parameters, "parameters")
        layouts = self._find_layouts(flattened(replica_groupings or {}, "replica_groupings"))
        self._layouts = {
            name: each._replace(independent=independent_groups) for name, each in layouts.items()
        }
        self._shapes = {name: layout.shape for name, layout in self._layouts.items()}
        self._defaults = {**settings, "lr_scale": 1.0, "loss_scaling": 1.0, "master_weights": False}
        self._defaults["maximize"] = bool(maximize)
        self._defaults = self._checked(self._defaults)
        self._overrides: dict[str, dict[str, Any]] = {name: {} for name in self._parameters}
        for selector, changes in (overrides or {}).items():
            checked = self._checked(changes)
            for name in selected(selector, self._shapes):
                self._overrides[name].update(checked)
        self._tunable = frozenset([tunable] if isinstance(tunable, str) else tunable)
        numeric = [key for key, value in self._defaults.items() if is_number(value)]
        if unknown := sorted(self._tunable.difference(numeric)):
            raise ValueError(f"{abridged(unknown)} cannot be tunable. These can: {abridged(numeric)}")
        self._hooks = list(hooks)
        if not all(map(callable, self._hooks)):
            raise TypeError(f"each hook must be a function of the parameters, unlike in {self._hooks}")
        self._scaler: scaling.Scaler | None = None
        self._loss_dtype = popxl.float32
        self.set_precision(master_weights=bool(master_weights), loss_scaling=loss_scaling)
        self._homes = Homes(checked_offload(offload), chunk_elements, self.elementwise)

    @abstractmethod
    def slots(self, settings: Settings, varying: Collection[str]) -> Slots:
        """The state that a parameter with these settings needs. Those named in `varying` may change later."""

    @abstractmethod
    def update(self, parameter: Parameter, state: Mapping[str, Tensor], settings: Settings) -> None:
        """Add the ops that overwrite one weight and its state. They run in sequence, on the weight's IPU."""

    def initial_value(self, slot: str, settings: Settings) -> float:
        """What a slot that is like the weight holds before the first step."""
        return 0.0

    def set_precision(
        self, *, master_weights: bool | None = None, loss_scaling: LossScaling | None = None
    ) -> None:
        """Replace these arguments of the constructor, before the state is made. None leaves one as it is."""
        if "factories" in vars(self) and (master_weights is not None or loss_scaling is not None):
            raise ValueError(
                "the optimiser's state is made already, so give master_weights and loss_scaling to its constructor"
            )
        if loss_scaling is not None:
            scale = scaling.checked_loss_scaling(loss_scaling)
            self._scaler = scale if isinstance(scale, scaling.Scaler) else None
            if self._scaler:
                scaling.refuse_other_scales(self._overrides.values())
                self._tunable |= {"loss_scaling"}
            if isinstance(scale, DynamicLossScaling):
                self._defaults["loss_scaling"] = float(scale.initial_scale)
            elif not isinstance(scale, AutomaticLossScaling):
                self._defaults["loss_scaling"] = scale
            elif isinstance(self._defaults["loss_scaling"], Tensor):
                raise TypeError("automatic loss scaling multiplies a number, but loss_scaling is a tensor")
        if master_weights is not None:
            self._defaults["master_weights"] = bool(master_weights)
        self._slots = {name: self._initial_slots(name) for name in self._parameters}
        self._starts = {
            f"params.{name}.{slot}": self.initial_value(slot, {**self._defaults, **self._overrides[name]})
            for name, slots in self._slots.items()
            for slot in slots
        }

    @cached_property
    def factories(self) -> NamedVariableFactories:
        """The factories of the state: `defaults.<setting>`, `params.<parameter>.<slot or setting>`, and with dynamic
        loss scaling `loss_scaler.<count>`.
        """
        made = {f"defaults.{key}": scalar_factory(key, value) for key, value in self._kept(self._defaults)}
        for key, (value, dtype) in self._scaler.STATE.items() if self._scaler else ():
            made[key] = scalar_factory(key.partition(".")[2], value, dtype)
        for name, layout in self._layouts.items():
            own = {key: scalar_factory(key, value) for key, value in self._kept(self._overrides[name])}
            for slot, kind in self._slots[name].items():
                start = self._starts[f"params.{name}.{slot}"]
                own[slot] = scalar_factory(slot, 0) if kind is None else layout.filled(slot, kind, start)
            made.update({f"params.{name}.{key}": factory for key, factory in own.items()})
        return NamedVariableFactories.from_dict(made)

    @cached_property
    def state(self) -> NamedTensors:
        """The variables of `factories`, made on first use. Assign to it if you make them yourself."""
        first = next(iter(self._parameters.values()))
        with (first.ir if isinstance(first, Tensor) else popxl.gir()).main_graph:
            factories = self.factories.to_dict()
            made = {key: self._homes.create(key, f, self._starts.get(key)) for key, f in factories.items()}
        return NamedTensors.from_dict(made)

    def set_offload(self, offload: Offload, slots: Mapping[tuple[str, str], Location] | None = None) -> None:
        """Replace `offload` unless this is None, and give locations to single slots, by parameter and slot."""
        if self._homes.are_settled and (offload is not None or slots):
            raise ValueError("the optimiser's state is in place already, so give offload to its constructor")
        if offload is not None:
            self._homes.default = checked_offload(offload)
        for (name, slot), location in (slots or {}).items():
            self._homes.overrides[f"params.{name}.{slot}"] = checked_offload(location)

    def storages(self) -> dict[str, Storage]:
        """Where each variable of `state` is. Their `read` adds the ops that bring one to the chip."""
        return self._homes.settle(self.state.to_dict())

    @property
    def loss_scaling(self) -> Number:
        """What the gradients must come multiplied by: a number or, if it is tunable or dynamic, its variable."""
        is_kept = "loss_scaling" in dict(self._kept(self._defaults))
        return cast(Number, self.state[scaling.SCALE] if is_kept else self._defaults["loss_scaling"])

    def loss_gradient(self, loss: Tensor) -> Tensor:
        """The gradient to give a loss: the whole scale, in its dtype. A fixed one that does not fit is an error."""
        self._loss_dtype, scale = loss.dtype, self.loss_scaling
        if self._scaler is None:
            check_fits_loss(self._defaults["loss_scaling"], loss.dtype)
        if not isinstance(scale, Tensor):
            return popxl.constant(scale, loss.dtype).reshape(loss.shape)
        if isinstance(self._scaler, AutomaticLossScaling):
            scale = scale * self.state[scaling.FACTOR]
        return ops.cast(scale, loss.dtype).reshape(loss.shape)

    @property
    def skipped_steps(self) -> Tensor:
        """The variable that counts the steps that dynamic loss scaling has skipped."""
        if self._scaler is None:
            raise AttributeError('only an optimiser with loss_scaling="dynamic" skips steps')
        return cast(Tensor, self.state[scaling.SKIPPED])

    def step(
        self,
        grads: Named,
        *,
        parameters: Named | None = None,
        state: Named | None = None,
        hooks: Iterable[Hook] = (),
        ipus: Mapping[str, int] | None = None,
        large: scaling.LargeGradients | None = None,
        **settings: Number,
    ) -> None:
        """Add the ops of one update to the current graph. The gradients are left as they are.

        Args:
            grads: A gradient for each parameter, by name. Other names are ignored.
            parameters: Stand-ins for the parameters, such as by-reference inputs or loads from remote buffers.
            state: Likewise for `state`.
            hooks: These run before the optimiser's own.
            ipus: By name, the IPUs of parameters whose tensors do not tell, such as those off the chip.
            large: What the trainer has counted for automatic loss scaling.
            settings: Numbers or tensors that replace the optimiser's defaults, but not its overrides.
        """
        if self._scaler:
            scaling.refuse_other_scales([settings])
        if isinstance(self._scaler, AutomaticLossScaling) and large is None:
            raise ValueError(
                "automatic loss scaling watches the backward pass, so only a StepPlan can take it"
            )
        weights = storages_of(
            self._parameters if parameters is None else parameters, self._shapes, "parameters"
        )
        gradients = storages_of(grads, self._shapes, "grads")
        if self._homes.are_chosen:
            self.storages()
        given = self._homes.replacing(flattened(self.state if state is None else state, "state"))
        stored = storages_of(given, self.factories.keys_flat(), "state")
        held = {key: set_role(s.read(), "optimiser state") for key, s in stored.items() if s.is_at_hand}
        defaults = {**self._current(self._defaults, "defaults", held), **self._checked(settings)}
        scalars, divided, updates = cache(scalar_on), cache(operator.truediv), []
        with popxl.in_sequence(), _lasting_writes():
            if scaling.FACTOR in held:
                with popxl.ipu(place_of(held[scaling.SCALE])[0]):
                    defaults["loss_scaling"] = held[scaling.SCALE] * held[scaling.FACTOR]
            for name, layout in self._layouts.items():
                own = {**defaults, **self._current(self._overrides[name], f"params.{name}", held)}
                check_in_graph(popxl.gcg(), **{k: v for k, v in own.items() if isinstance(v, Tensor)})
                weight, grad = weights[name], gradients[name]
                ipu = ipus[name] if ipus else place_of(weight.held, grad.held, self._parameters[name])[0]
                involved = [*(stored[f"params.{name}.{slot}"] for slot in self._slots[name]), weight, grad]
                cut = next((each.shards for each in involved if each.shards), None)
                is_moved = self._homes.default.off_chip or not all(each.is_at_hand for each in involved)
                layout = layout if weight.shards else layout.held_in(weight.spec)
                if cut and layout.shards > 1:  # a stand-in that is a shard already
                    weight, layout = replace(weight, shards=layout.shard_grouping), layout._replace(shards=1)
                bound = self._homes.bound if is_moved else None
                parameter = Parameter(name, weight, grad, layout, ipu, scalars, cut, bound)
                with popxl.ipu(ipu):
                    sign = -1 if own["maximize"] else 1
                    parameter.scale_grad(divided(sign, parameter.local(own["loss_scaling"])))
                updates.append((parameter, own))
            every = [parameter for parameter, _ in updates]
            guard: AbstractContextManager[None] = nullcontext()
            # Ahead of the hooks, since clipping can hide an infinity.
            if isinstance(self._scaler, DynamicLossScaling):
                guard = only_if(self._scaler.adjust(every, held), "update")
            elif self._scaler and large:
                guard = only_if(self._scaler.adjust(every, held, large, self._loss_dtype), "update")
            for hook in (*hooks, *self._hooks):
                if hook(list(every)) is not None:
                    raise TypeError(f"a hook must assign to each `grad` and return None, unlike {hook!r}")
            with guard, _lasting_writes():  # again, since a guard moves the ops to a graph of their own
                run_jobs([self._job(parameter, own, stored) for parameter, own in updates])

    def set(self, session: popxl.Session, only: Selector | None = None, **settings: float) -> None:
        """Change tunable settings from the host, between runs and with no recompilation.

        They are the defaults or, with `only`, the overrides of those parameters. If one is refused, none changes.
        """
        owners = {"defaults": self._defaults}
        if only is not None:
            owners = {f"params.{name}": self._overrides[name] for name in selected(only, self._shapes)}
        data: dict[Variable, Any] = {}
        for key, value in self._checked(settings).items():
            if key == "loss_scaling" and self._scaler is None:
                check_fits_loss(value, self._loss_dtype)
            for owner, known in owners.items():
                if key not in known:
                    raise ValueError(f"{owner} follows the default {key}. Give it its own in `overrides`")
                if key not in dict(self._kept(known)):
                    raise ValueError(
                        f"{key} is not in a variable. Give it as a number, and list it in `tunable`"
                    )
                if "state" not in vars(self):
                    raise ValueError("the optimiser has no variables. Assign those of `factories` to `state`")
                data[self.state[f"{owner}.{key}"]] = value
        session.write_variables_data(data)

    def _job(self, parameter: Parameter, settings: Settings, stored: Mapping[str, Storage]) -> Job:
        name = parameter.name
        varying = {key for key, value in settings.items() if isinstance(value, Tensor)}
        needed = self._slots_for(name, settings, varying)
        if absent := [slot for slot in needed if slot not in self._slots[name]]:
            raise ValueError(
                f"these settings need a {absent[0]} for {name}. List those that vary in `tunable`"
            )
        state = {slot: stored[f"params.{name}.{slot}"] for slot in self._slots[name]}
        counters = {slot: state.pop(slot).read() for slot, kind in self._slots[name].items() if kind is None}
        with popxl.ipu(parameter.ipu), popxl.name_scope(name):
            local = {key: parameter.local(value) for key, value in settings.items()}
            local["lr"] = local["lr"] * local["lr_scale"]

        def rule(part: Parameter, slots: Mapping[str, Tensor]) -> None:
            with updating(
                part.weight, slots[MASTER] if self._has_master(name, settings) else None
            ) as updated:
                part.weight = updated
                self.update(part, slots, local)

        return Job(parameter, state, counters, rule, self.norms if self.elementwise else None)

    def _find_layouts(self, groupings: Mapping[str, ReplicaGrouping | None]) -> dict[str, Layout]:
        if not self._parameters:
            raise ValueError("there are no parameters to optimise")
        for name, source in self._parameters.items():
            if not isinstance(source, Tensor | VariableFactory):
                raise TypeError(f"{name} must be a tensor or a variable factory, not {type(source).__name__}")
            checked_dtype(name, source.dtype)
        return {name: Layout.of(source, groupings.get(name)) for name, source in self._parameters.items()}

    def _checked(self, settings: Settings) -> dict[str, Any]:
        checked: dict[str, Any] = {}
        for key, value in settings.items():
            if key not in self._defaults:
                raise ValueError(
                    f"{type(self).__name__} has no {key!r}, only {abridged(self._defaults, shown=20)}"
                )
            if key.endswith("_dtype"):
                checked[key] = checked_dtype(key, value)
            elif isinstance(self._defaults[key], bool):
                checked[key] = bool(value)
            else:
                checked[key] = checked_number(key, value)
        return checked

    def _initial_slots(self, name: str) -> Slots:
        settings = {**self._defaults, **self._overrides[name]}
        varying = self._tunable | {k for k, v in settings.items() if isinstance(v, Tensor)}
        return self._slots_for(name, settings, varying)

    def _slots_for(self, name: str, settings: Settings, varying: Collection[str]) -> Slots:
        slots = self.slots(settings, varying)
        return {**slots, MASTER: popxl.float32} if self._has_master(name, settings) else slots

    def _has_master(self, name: str, settings: Settings) -> bool:
        return settings["master_weights"] and needs_master(self._layouts[name].dtype)

    def _kept(self, settings: Settings) -> list[tuple[str, float]]:
        """The settings that live in variables."""
        return [(k, v) for k, v in settings.items() if k in self._tunable and not isinstance(v, Tensor)]

    def _current(self, settings: Settings, owner: str, held: Mapping[str, Tensor]) -> Settings:
        return {**settings, **{key: held[f"{owner}.{key}"] for key, _ in self._kept(settings)}}
