"""The changes that one patch makes, each checked against what it replaces."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from comfyui_vulkan.fingerprints import Guard, Place
from comfyui_vulkan.session import Session

Function = Callable[..., Any]
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Misfit(Exception):
    """ComfyUI is not what a patch was written for."""


class Editor:
    """Collects a patch's changes. All are made, or none."""

    def __init__(self, session: Session, patch: str) -> None:
        self.session, self._patch = session, patch
        self._changes: list[tuple[Any, str, Any]] = []

    def expect(self, owner: Any, *names: str) -> None:
        """Declares names that the patch's replacements will use. Those that the patch itself uses need no mention."""
        for name in names:
            if not hasattr(owner, name):
                raise Misfit(f"{getattr(owner, '__name__', type(owner).__name__)} has no {name}")

    def set(self, owner: Any, **values: Any) -> None:
        """Replaces attributes, which must exist."""
        self.expect(owner, *values)
        self._changes += [(owner, name, value) for name, value in values.items()]

    def set_present(self, owner: Any, **values: Any) -> None:
        """For switches of features that a ComfyUI need not have."""
        self.set(owner, **{name: value for name, value in values.items() if hasattr(owner, name)})

    def wrap(self, owner: Any, name: str | None = None) -> Callable[[Function], None]:
        """Decorates a function that decides or observes, in place of the one of the same name.

        It receives the original, and then the original's first parameters, as many as it names. Arguments that it
        does not take are passed on when it calls the original.
        """

        def register(replacement: Function) -> None:
            target = name or replacement.__name__
            original = self._current(owner, target)
            self.set(owner, **{target: functools.wraps(original)(_fitted(replacement, original, restates=False))})

        return register

    def restate(self, owner: Any, name: str | None = None, also: Sequence[Place] = ()) -> Callable[[Function], None]:
        """Like `wrap`, for a function that computes the original's result in another way.

        The original runs instead unless it, and all that it calls by name, has a known fingerprint. `also` are the
        callees that it reaches in other ways, such as a sublayer's `forward`. The patch's other changes do not depend
        on this one.
        """

        def register(replacement: Function) -> None:
            with self.optional():
                target = name or replacement.__name__
                original = self._current(owner, target)
                ours = _fitted(replacement, original, restates=True)
                guard_for: Function = functools.cache(lambda kind: self.guard(original, *also, kind=kind))

                def function(*args: Any, **kwargs: Any) -> Any:
                    return (ours if guard.holds() else original)(*args, **kwargs)

                def method(layer: Any, *args: Any, **kwargs: Any) -> Any:
                    own = guard_for(type(layer))
                    fits = own.holds() and not any(map(vars(layer).__contains__, own.survey.methods))
                    return (ours if fits else original)(layer, *args, **kwargs)

                is_method = isinstance(owner, type)
                guard = guard_for(owner if is_method else None)
                self.set(owner, **{target: functools.wraps(original)(method if is_method else function)})

        return register

    def guard(self, *roots: Function | Place, kind: type | None = None) -> Guard:
        """For restating code that `restate` does not suit, which must ask `holds()` at every call."""
        guard = Guard(self._patch, roots, kind, self.stand_aside)
        self.session.guards.add(guard)
        return guard

    @contextmanager
    def optional(self) -> Iterator[None]:
        """Changes that the rest of the patch can do without. If they do not fit, only they are left out."""
        before = len(self._changes)
        try:
            yield
        except Exception as error:
            del self._changes[before:]
            self.stand_aside(explain(error))

    @contextmanager
    def later(self) -> Iterator["Editor"]:
        """For classes that ComfyUI defines while it runs. The changes are optional, and made when the block ends."""
        editor = Editor(self.session, self._patch)
        with editor.optional():
            yield editor
        editor.commit()

    def stand_aside(self, reason: str) -> None:
        self.session.aside.setdefault(self._patch, reason)

    def commit(self) -> Callable[[], None]:
        """Returns what undoes it."""
        before = [(owner, name, getattr(owner, name)) for owner, name, _ in reversed(self._changes)]
        _assign(self._changes)
        return functools.partial(_assign, before)

    def _current(self, owner: Any, name: str) -> Any:
        """With this patch's earlier changes."""
        self.expect(owner, name)
        pending = (value for changed, key, value in reversed(self._changes) if changed is owner and key == name)
        return next(pending, getattr(owner, name))


def explain(error: Exception) -> str:
    return str(error) if isinstance(error, Misfit) else f"{type(error).__name__}: {error}"


def _assign(changes: Sequence[tuple[Any, str, Any]]) -> None:
    for owner, name, value in changes:
        setattr(owner, name, value)


def _fitted(replacement: Function, original: Function, restates: bool) -> Function:
    """`replacement`, callable as `original` is. If it `restates`, an argument that it does not take rules it out."""
    ours, theirs = inspect.getfullargspec(replacement), inspect.signature(original).parameters
    named = ours.args[1:]
    positional = [name for name, parameter in theirs.items() if parameter.kind in _POSITIONAL]
    if positional[: len(named)] != named:
        raise Misfit(f"{original.__name__} takes ({', '.join(theirs)}), not ({', '.join(named)})")
    # The defaults are ComfyUI's to choose.
    defaults = [(at, name, theirs[name].default) for at, name in enumerate(named)]
    defaults = [entry for entry in defaults if entry[2] is not inspect.Parameter.empty]
    keywords = {*named, *ours.kwonlyargs}

    def call(*args: Any, **kwargs: Any) -> Any:
        unknown: dict[str, Any] = {}
        if len(args) > len(named) and not ours.varargs:
            if len(args) > len(positional):
                return original(*args, **kwargs)
            unknown.update(zip(positional[len(named) :], args[len(named) :], strict=False))
            args = args[: len(named)]
        if kwargs and not ours.varkw:
            unknown.update((name, kwargs.pop(name)) for name in kwargs.keys() - keywords)
        if unknown and restates:
            return original(*args, **kwargs, **unknown)
        for at, name, default in defaults:
            if at >= len(args):
                kwargs.setdefault(name, default)
        return replacement(functools.partial(original, **unknown) if unknown else original, *args, **kwargs)

    return call
