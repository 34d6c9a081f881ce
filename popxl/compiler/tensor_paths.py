"""Names each tensor at each of the call sites that lead to it, and finds those that a pattern means."""

from __future__ import annotations

import difflib
import fnmatch
import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from popxl._ir import Constant, Family, Graph, Ir, Op, Tensor, Variable
from popxl._ir.graph import callees_first
from popxl._ir.naming import LINK
from popxl._ir.op import GRADIENT_PREFIX, ONNX_NODE_TAG

Scopes = tuple[str, ...]

# What popxl appends to a name: an op's number, then the position of a result, or a number that avoids a clash.
_SUFFIX = r"(:\d+(/\d+)?)?(__t\d+)*"
_MADE_UP = re.compile(r"(:\d+(\.\d+)?|__t\d+|(^|/)t)$")

# A pipeline has a copy of each of these for each step that fills or drains it.
_TRANSFERS = (Family.HOST_TRANSFER, Family.REMOTE_TRANSFER, Family.DEVICE_COPY)


@dataclass(frozen=True, eq=False)
class TensorPath:
    """A tensor, as it is reached through call sites with these scopes.

    Attributes:
        name: Unique in the Ir, except that the copies of one transfer share it.
        tensor: The tensor.
        callers: The name scopes of the call sites, outermost first.
        spellings: Its names under these callers, as `normalised` gives them. A pattern may match from any part.
        local_spellings: Its id and its names within its graph. A pattern must match these from their start.
    """

    name: str
    tensor: Tensor
    callers: Scopes
    spellings: tuple[str, ...] = ()
    local_spellings: tuple[str, ...] = ()


def normalised(name: str) -> str:
    """A name or pattern in which dots and slashes are the same."""
    return name.replace(".", "/").strip("/")


def selected(paths: Sequence[TensorPath], expression: str) -> list[TensorPath]:
    """The paths that a regular expression matches from their start or, failing that, from a later part.

    Variables are often named without the outer scopes, so matching them does not hide the results in those scopes.
    """
    whole, ending = re.compile(expression).fullmatch, re.compile(f"(?s:.*/)?{expression}").fullmatch
    first = {path for path in paths if any(map(whole, (*path.spellings, *path.local_spellings)))}
    if any(path.tensor.producer is not None for path in first):
        return [path for path in paths if path in first]
    later = (path for path in paths if not first or path.tensor.producer is not None)
    found = first | {path for path in later if any(map(ending, path.spellings))}
    return [path for path in paths if path in found]


def _named_after_another(paths: Sequence[TensorPath], name: str) -> list[TensorPath]:
    """The paths with a name or id such as `w#cast`. No wildcard matches one, since its scopes are another tensor's."""
    return [path for path in paths if name in (path.tensor.name, path.tensor.id)] if LINK in name else []


def named_by(paths: Sequence[TensorPath], key: str) -> list[TensorPath]:
    """The paths that have this name, perhaps without its outer scopes or the op's number. It has no wildcards."""
    plain = normalised(key)
    found = [path for path in paths if normalised(path.name) == plain]
    found = found or [path for path in paths if plain in (*path.spellings, *path.local_spellings)]
    return found or _named_after_another(paths, key) or selected(paths, re.escape(plain) + _SUFFIX)


class TensorPaths:
    """All the tensors that a run can reach, in the order of their first execution.

    Attributes:
        paths: One for each tensor and each distinct scope that it runs under.
        callee_scopes: For a call site's id and the scopes that its graph runs under, those of its callees.
    """

    def __init__(self, ir: Ir) -> None:
        self._site_scopes: dict[Graph, set[Scopes]] = defaultdict(set)
        for op in (op for graph in callees_first(ir.main_graph) for op in graph.ops):
            for callee in op.called_graphs:
                scopes = _parts(op.name_scopes)
                self._site_scopes[callee].update(scopes[: end + 1] for end in range(len(scopes)))
        self.callee_scopes: dict[tuple[int, Scopes], Scopes] = {}
        self._implied = functools.cache(scopes_of_weights)
        self._owners: dict[str, Tensor] = {}
        reached = list(self._reached(ir.main_graph))
        # An input gives way to a result or a variable that has the same name.
        named = {at: self._path(*at) for at in sorted(reached, key=lambda at: _is_input(at[0]))}
        self.paths = [named[at] for at in reached]

    def matching(self, pattern: str | Tensor) -> list[TensorPath]:
        """The paths that a pattern means. Brackets are wildcards only if no name has them."""
        if isinstance(pattern, Tensor):
            return [path for path in self.paths if path.tensor is pattern] or self.matching(
                pattern.plain_name
            )
        plain = normalised(pattern)
        for reading in dict.fromkeys((plain.replace("[", "[[]"), plain)):
            glob = fnmatch.translate(reading)[:-2]  # without its anchor
            if found := selected(self.paths, f"{glob}{_SUFFIX}(?s:/.*)?"):
                return found
        if found := _named_after_another(self.paths, pattern):
            return found
        names = [path.name for path in self.paths if path.spellings]
        raise ValueError(
            f"watch: no tensor's name or scope matches {pattern!r}. {near_names(pattern, names)}"
        )

    def _reached(self, main: Graph) -> Iterator[tuple[Tensor, Scopes]]:
        seen: set[tuple[Graph, Scopes]] = {(main, ())}
        stack = [(_contents(main), tuple[str, ...]())]
        while stack:
            contents, callers = stack[-1]
            item = next(contents, None)
            if item is None:
                stack.pop()
            elif isinstance(item, Tensor):
                yield item, callers
            else:
                inner = (*callers, *self._own_part(item.graph, _parts(item.name_scopes)))
                inner += self._implied(item.called_graphs[0]).get(item, ())
                self.callee_scopes[item.id, callers] = inner
                for callee in reversed(item.called_graphs):
                    if (callee, inner) not in seen:
                        seen.add((callee, inner))
                        stack.append((_contents(callee), inner))

    def _own_part(self, graph: Graph, scopes: Scopes) -> Scopes:
        """Without the scopes that were open when the graph was traced, for which each call site has its own."""
        start = 0
        while start < len(scopes) and scopes[: start + 1] in self._site_scopes[graph]:
            start += 1
        return scopes[start:]

    def _own_name(self, graph: Graph, name: str) -> str:
        mark = GRADIENT_PREFIX if name.startswith(GRADIENT_PREFIX) else ""
        *scopes, last = name.removeprefix(mark).split("/")
        return mark + "/".join((*self._own_part(graph, tuple(scopes)), last))

    def _path(self, t: Tensor, callers: Scopes) -> TensorPath:
        prefix = "/".join((*callers, ""))
        unique = f"{prefix}{t.graph.id or 'main'}/{t.plain_name}"
        if _is_incidental(t):
            return TensorPath(unique, t, callers)
        names = [self._own_name(t.graph, name) for name in (t.plain_name, *reversed(t.former_names))]
        given = [name for name in names if not _MADE_UP.search(name)]
        if t.producer is not None and t.producer.family in _TRANSFERS:
            given = [re.sub(r"(__t\d+)+$", "", names[-1])]  # a load often has the name of its stream
        wanted = (prefix + name for name in (*given[:1], names[0]))
        name = next((name for name in wanted if _are_one(self._owners.setdefault(name, t), t)), unique)
        names += [self._own_name(t.graph, alias) for alias in _aliases(t)]
        full = dict.fromkeys(normalised(prefix + name) for name in names)
        local = dict.fromkeys(map(normalised, (name, t.id.removesuffix(t.name) + t.plain_name, *names)))
        return TensorPath(name, t, callers, tuple(full), tuple(one for one in local if one not in full))


def scopes_of_weights(graph: Graph) -> dict[Op, Scopes]:
    """Scopes for those calls of a graph that have none to tell them apart, taken from the variables that they pass.

    Calls that pass `layers.0.fc.weight` and `layers.1.fc.weight` get `layers.0` and `layers.1`.
    """
    alike: dict[tuple[Graph, Scopes], list[Op]] = defaultdict(list)
    for site in graph.call_sites:
        if len(site.sites) == 1:
            alike[site.graph, _parts(site.name_scopes)].append(site)
    found: dict[Op, Scopes] = {}
    for (_, scopes), sites in alike.items():
        last = normalised("/".join(scopes)).rpartition("/")[2]  # a name may repeat the calls' own scopes
        for arguments in zip(*(site.sites[0][1] for site in sites), strict=False):
            if len(set(arguments)) == 1:
                continue
            names = [_variable_name(t).split("/") for t in arguments]
            ending = _common_ending(names)
            if 0 < ending < min(map(len, names)):
                for site, name in zip(sites, names, strict=True):
                    start = name.index(last) + 1 if last in name[: -ending - 1] else 0
                    found[site] = (".".join(name[start:-ending]),)
                break
    return found


def _common_ending(names: Sequence[Sequence[str]]) -> int:
    """How many parts all the names end with."""
    columns = list(zip(*map(reversed, names), strict=False))
    return next((index for index, parts in enumerate(columns) if len(set(parts)) > 1), len(columns))


def _variable_name(t: Tensor) -> str:
    """The normalised name of the one variable that a tensor stands for, or else nothing."""
    while _is_input(t):
        given = {bound[t] for site in t.graph.call_sites for bound in site.bindings.arguments if t in bound}
        if len(given) != 1:
            break
        (t,) = given
    return normalised(t.name) if isinstance(t, Variable) else ""


def _is_incidental(t: Tensor) -> bool:
    """Whether no pattern means it: a number in an expression, or an input by which a transform passes a tensor on."""
    if isinstance(t, Constant):
        return bool(_MADE_UP.search(t.name))
    is_activation = bool(t.graph.differentiated_ops) and not t.name.startswith(GRADIENT_PREFIX)
    return _is_input(t) and (is_activation or bool(t.former_names))


def _aliases(t: Tensor) -> Iterator[str]:
    """A gradient is in its tensor's scope. A result is in its op's, and goes by the op's label, node or stream too."""
    names = (t.plain_name, *t.former_names)
    for name in (name for name in names if name.startswith(GRADIENT_PREFIX)):
        yield re.sub(
            r"[^./]*$", lambda last: GRADIENT_PREFIX + last[0], name.removeprefix(GRADIENT_PREFIX), count=1
        )
    if (op := t.producer) is not None:
        prefix = "/".join((*op.name_scopes, ""))
        stream = op.channel.tensor_id if op.family is Family.HOST_TRANSFER else None
        for name in filter(None, (*names, op.label, op.tag(ONNX_NODE_TAG), stream)):
            yield name if name.startswith(prefix) else prefix + name


def _parts(scopes: Scopes) -> Scopes:
    return tuple(part for scope in scopes for part in scope.split("/"))


def _is_input(t: Tensor) -> bool:
    return t.producer is None and t.graph is not t.graph.main_graph


def _are_one(first: Tensor, second: Tensor) -> bool:
    """Whether they are the same, or the results of two copies of one transfer."""
    a, b = first.producer, second.producer
    if a is None or b is None or a.family not in _TRANSFERS:
        return first is second
    return (a.definition, a.source, a.channel, first.spec) == (b.definition, b.source, b.channel, second.spec)


def sources(graph: Graph) -> list[Tensor]:
    """The tensors that have a value when a graph begins: its inputs, and the variables and constants that it uses."""
    used = (t for op in graph.ops for t in op.inputs if t.producer is None)
    return list(dict.fromkeys([*graph.inputs, *used]))


def _contents(graph: Graph) -> Iterator[Tensor | Op]:
    """A graph's tensors and call sites, in order."""
    yield from sources(graph)
    for op in graph.ops:
        if op.definition.sites:
            yield op
        yield from op.outputs


def near_names(wanted: str, names: Iterable[str]) -> str:
    """A sentence that offers the names and scopes that are most like one that was not found."""
    known: dict[str, str] = {}
    for name in names:
        for end in (*(match.start() for match in re.finditer(r"/|\.(?!\d+$)", name)), len(name)):
            known.setdefault(normalised(name[:end]), name[:end])
    known.pop("", None)
    near: Sequence[str] = difflib.get_close_matches(normalised(wanted.strip("*")), known, 5, 0.5)
    if near:
        return f"Did you mean {', '.join(repr(known[name]) for name in near)}?"
    outermost = sorted(known, key=lambda name: (":" in name, name.count("/")))[:8]
    return f"Some that exist: {', '.join(repr(known[name]) for name in outermost) or 'none'}"
