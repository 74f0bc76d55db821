"""What `dualpath.integrations.transformers.register` installs."""

NAME = "dualpath"
PAGED_NAME = f"paged|{NAME}"  # Some releases rename the implementation for `generate_batch`.
