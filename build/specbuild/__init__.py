"""From a recipe to a model repository. This is the half of specserve that runs in CI."""
