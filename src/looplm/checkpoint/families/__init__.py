"""One adapter for each published `model_type`. It only translates: a config to a spec, and tensor names to ours."""
