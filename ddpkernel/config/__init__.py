"""The settings, where they come from, and what they ask for."""

from ddpkernel.config.cluster_request import (
    ClusterRequest,
    check_options,
    cluster_request_of,
    launcher_of,
)
from ddpkernel.config.settings import ABOUT, FLAGS, Interval, Settings
from ddpkernel.config.sources import (
    Layer,
    ambient_layers,
    config_files,
    environment_layer,
    file_layer,
    flag_layer,
    forced_layer,
    parse_sizes,
    resolve,
)

__all__ = [
    "ABOUT",
    "FLAGS",
    "ClusterRequest",
    "Interval",
    "Layer",
    "Settings",
    "ambient_layers",
    "check_options",
    "cluster_request_of",
    "config_files",
    "environment_layer",
    "file_layer",
    "flag_layer",
    "forced_layer",
    "launcher_of",
    "parse_sizes",
    "resolve",
]
