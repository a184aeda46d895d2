"""tune's divergence of three quantizations of a real model, beside llama-perplexity's.

python benchmarks/quantizations.py
"""

import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))

from support.perplexity import by_llama_perplexity, by_tune

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        files, recommended = by_tune(run := Path(folder) / "run")
        for file, (kl, error, same_top) in zip(files, by_llama_perplexity(run), strict=True):
            print(f"{file}; llama-perplexity: {kl:.4f} ± {error:.4f}, same top {same_top:.1%}")
        print(f"Recommended: {recommended}")
