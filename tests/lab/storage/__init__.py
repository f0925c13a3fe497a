"""Real storage for the lab's pods: a CSI driver, PostgreSQL on top of it, and a pod that serves FUSE."""

from .csi import csi_claim, install_csi
from .fuse import fuse_claim, fuse_path, fuse_server, fuse_writer
from .postgresql import Postgres, postgres

__all__ = ["Postgres", "csi_claim", "fuse_claim", "fuse_path", "fuse_server", "fuse_writer", "install_csi", "postgres"]
