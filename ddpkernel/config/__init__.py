"""The settings, where they come from, and what they ask for."""

from ddpkernel.config.settings import ABOUT, FLAGS, Settings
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
from ddpkernel.config.wishes import Wish, check_options, launcher_of, wish_of

__all__ = [
    "ABOUT",
    "FLAGS",
    "Layer",
    "Settings",
    "Wish",
    "ambient_layers",
    "check_options",
    "config_files",
    "environment_layer",
    "file_layer",
    "flag_layer",
    "forced_layer",
    "launcher_of",
    "parse_sizes",
    "resolve",
    "wish_of",
]
