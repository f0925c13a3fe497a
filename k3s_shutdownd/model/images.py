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
        reference = own.get("imageID", "")
        name = _in_full(container.get("image", ""), own.get("image", ""), reference)
        yield Image(name, reference, is_never_pulled=container.get("imagePullPolicy") == "Never")


def _in_full(typed: str, *reported: str) -> str:
    """The runtime adds the default registry and tag. Of an image with several tags, it may report any."""
    endings = (f"/{typed}", f"/{typed}:latest")
    return next((name for name in reported if f"/{name}".endswith(endings)), typed)
