"""Runs jaxformer's commands on a Cloud TPU slice, through gcloud. docs/tpu.md is the guide."""
