"""`python -m distrain.slurm RECIPE [key=value ...]` prints the run's folder, for the scripts in launch/."""

import sys
from contextlib import redirect_stdout

from distrain.errors import UserError
from distrain.recipe import load_recipe
from distrain.runtime.run_folder import RunFolder


def main(words: list[str]) -> int:
    try:
        if not words:
            raise UserError("Name a recipe: sbatch SCRIPT RECIPE [key=value ...]")
        with redirect_stdout(sys.stderr):  # a Python recipe may print
            recipe = load_recipe(words[0], words[1:])
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(RunFolder(recipe.output_dir).path)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
