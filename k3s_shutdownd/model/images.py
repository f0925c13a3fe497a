"""The images of a pod's containers, and whether another node could get them."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Image:
    name: str
    """In full, as the runtime gives it, once the container has been created."""
    reference: str = ""
    """The status's `imageID`."""
    is_never_pulled: bool = False

    def is_among(self, names: Collection[str]) -> bool:
        return self.name in names or self.reference in names

    @property
    def was_imported(self) -> bool:
        """A pulled image is known by a repository and a digest. `ctr import` gives it none, or makes one up."""
        repository, at, _ = self.reference.partition("@")
        return bool(self.reference) and (not at or repository.rpartition("/")[2].startswith("import-"))


def images_from_api(spec: Mapping[str, Any], status: Mapping[str, Any]) -> Iterator[Image]:
    reported = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    by_container = {each["name"]: each for each in reported}
    for container in (*spec.get("initContainers", ()), *spec["containers"]):
        own = by_container.get(container["name"], {})
        name = own.get("image") or container.get("image", "")
        yield Image(name, own.get("imageID", ""), is_never_pulled=container.get("imagePullPolicy") == "Never")
