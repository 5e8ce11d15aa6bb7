"""An instance whose model is divided over several processes: tensor and pipeline parallelism."""
