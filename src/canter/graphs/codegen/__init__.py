"""From loops and products to LLVM's text. It is written already vectorised, so no optimiser has to run."""
