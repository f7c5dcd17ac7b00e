"""A model as a site gets it, by the code that a job runs."""

import torch

import secagg_fl as fl
from secagg_fl.model.global_model import GlobalModel
from secagg_fl.worker.model_cache import LocalModel
from secagg_fl.worker.settings import Policy


def at_a_site(model, example, **keys):
    """Returns it and its graph's format. It is held to a site's default limits."""
    sent = GlobalModel(fl.ModelConfig(model, example=example, **keys))
    local = LocalModel.from_graph(sent.spec, Policy(), torch.device("cpu"))
    return local.reset(sent.values | sent.constants), sent.spec.graph_format
