"""Name a config's targets, so that no two measurements share a name."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from benchmill.spec.hashing import digest
from benchmill.spec.target import Target
from benchmill.spec.variants import plain_numbers, traits_of, variants_of

Part = TypeVar("Part")


def with_names(parts: Mapping[Part, list[Target]]) -> dict[Part, list[Target]]:
    """Name the targets of each matrix, and keep the first of those that are equal."""
    longer = _longer_paths(target for targets in parts.values() for target in targets)
    alike: dict[str, dict[str, Target]] = defaultdict(dict)
    kept: dict[Part, list[Target]] = {part: [] for part in parts}
    for part, targets in parts.items():
        for target in targets:
            params = target.settings.applied(target.model)
            paths = {
                key: longer[path]
                for key, path in _paths(target).items()
                if path in longer and params.get(key) == path.name
            }
            target = target.model_copy(update={"variant": paths}) if paths else target
            traits = digest(traits_of(target.effort, target.placement))
            same = alike[digest([target.benchmark, plain_numbers(params) | paths], 32)]
            if same.setdefault(traits, target) is target:
                kept[part].append(target)
    varied = {}
    for twins in (list(same.values()) for same in alike.values() if len(same) > 1):
        variants = variants_of([traits_of(target.effort, target.placement) for target in twins])
        for target, variant in zip(twins, variants, strict=True):
            varied[id(target)] = target.model_copy(update={"variant": target.variant | variant})
    return {part: [varied.get(id(t), t).named() for t in targets] for part, targets in kept.items()}


def _paths(target: Target) -> dict[str, Path]:
    return {key: value for key, value in target.settings if isinstance(value, Path)}


def _longer_paths(targets: Iterable[Target]) -> dict[Path, str]:
    """For the paths that share their last part, return the shortest endings that differ."""
    by_name: dict[str, dict[Path, tuple[str, ...]]] = defaultdict(dict)
    for path in {path for target in targets for path in _paths(target).values()}:
        by_name[path.name][path] = Path(os.path.normpath(path)).parts[1:]
    longer: dict[Path, str] = {}
    for paths in by_name.values():
        whole, count = set(paths.values()), 1
        while len({parts[-count:] for parts in whole}) < len(whole):
            count += 1
        if count > 1:
            longer |= {path: "/".join(parts[-count:]) for path, parts in paths.items()}
    return longer
