"""Records a model that the tracer refuses, by torch.export. It runs only at the coordinator."""
