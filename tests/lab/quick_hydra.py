"""Hydra spends a third of each composition on work whose result never changes.

Only this process is spared it. The commands that tests spawn use Hydra as it is.
"""

import copy
import functools
from types import SimpleNamespace

import omegaconf.omegaconf
import yaml
from hydra._internal.core_plugins.structured_config_source import StructuredConfigSource
from omegaconf._utils import get_yaml_loader


def spare_repeated_work(patch):
    """Parse each YAML text once, and share the store of schemas, which copies what it gives out."""
    patch.setattr(omegaconf.omegaconf, "yaml", SimpleNamespace(**vars(yaml) | {"load": _load}))
    patch.setattr(StructuredConfigSource, "__deepcopy__", lambda self, _: self, raising=False)


def _load(source, Loader):
    if isinstance(source, str):
        return yaml.load(source, Loader)
    try:
        return copy.deepcopy(_parsed(source.read()))
    except yaml.YAMLError:
        source.seek(0)
        return yaml.load(source, Loader)  # for the error that names the file


@functools.cache
def _parsed(text):
    return yaml.load(text, get_yaml_loader())
