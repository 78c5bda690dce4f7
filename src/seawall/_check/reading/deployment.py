"""What the files beside the code say of how it is run: its probes, its proxies and its start commands."""

from dataclasses import dataclass, field
from pathlib import Path

from seawall._check.reading.launches import Launch, launches_in
from seawall._check.reading.manifests import Container, containers_in
from seawall._check.reading.meshes import MeshRetry, mesh_retries_in_nginx, mesh_retries_in_yaml
from seawall._check.reading.sources import Text, Unreadable, read_bytes, read_text


@dataclass
class Deployment:
    containers: list[Container] = field(default_factory=list)
    mesh_retries: list[MeshRetry] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)

    def read_yaml(self, path: Path) -> Text:
        text = read_text(path)
        self.launches += launches_in(path, text)
        self.containers += containers_in(path, text)
        self.mesh_retries += mesh_retries_in_yaml(path, text)
        return Text(path, text)

    def read_other(self, path: Path) -> Text | None:
        """A script or a proxy's settings. Its text is kept only if a finding may point at it."""
        try:
            text = read_bytes(path).decode("utf-8-sig", errors="replace").replace("\r\n", "\n").replace("\r", "\n")
        except Unreadable:  # Most such files say nothing that a rule needs, so one that is left out is no news.
            return None
        self.launches += launches_in(path, text)
        retries = list(mesh_retries_in_nginx(path, text))
        self.mesh_retries += retries
        return Text(path, text) if retries else None
