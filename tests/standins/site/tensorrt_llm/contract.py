import json
import os
import sys
from pathlib import Path

CONTRACT = json.loads((Path(__file__).parents[2] / "contract.json").read_text())
CONTROL = Path(os.environ["STANDIN_CONTROL"])


def check_keywords(call, keywords, also=()):
    if unknown := set(keywords) - set(CONTRACT["python_api"][f"tensorrt_llm.{call}"]) - set(also):
        raise TypeError(f"{call} got unexpected keywords {sorted(unknown)}")


def record(name, **facts):
    with (CONTROL / f"{name}.log").open("a") as log:
        log.write(json.dumps(facts) + "\n")


def fault(name):
    path = CONTROL / f"{name}.fault"
    return path.read_text() if path.exists() else None


def crash_if_asked(name):
    if fault(name) == "crash":
        print(*(f"line {n}" for n in range(100)), "CUDA out of memory", sep="\n")
        sys.exit(3)
