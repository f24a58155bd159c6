"""One short CUDA or Python file that shows a case's fault, and needs no gemmrepro."""
