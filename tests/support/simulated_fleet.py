"""A folder of qualifications with chosen noise and chosen faults."""

import json
import random
import uuid

from tests.support.serving import stand_in_node


def widened(gpus):
    """The stored node, with its second GPU repeated."""
    node = stand_in_node()
    qualification = node["qualification"]
    for number in range(2, gpus):
        for items in (node["results"], node["machine"]["devices"], qualification["steps"]):
            own = [
                e
                for e in items
                if "cuda:1" in (e.get("device"), e.get("id")) or e.get("devices") == ["cuda:1"]
            ]
            items.extend(json.loads(json.dumps(own).replace("cuda:1", f"cuda:{number}")))
        qualification["devices"].append(f"cuda:{number}")
    return node


def simulate(
    folder, count, speed=lambda name, case, section: 1.0, change=None, gpus=2, noise=0.03, seed=0
):
    """Each metric of each node has its own noise, which the node's GPUs share."""
    rng, template = random.Random(seed), json.dumps(widened(gpus))
    folder.mkdir(exist_ok=True)
    for number in range(count):
        node, name, luck = json.loads(template), f"node{number}", {}
        node.update(run_id=uuid.uuid4().hex, node=name)
        node["machine"]["host_id"] = f"{number:032x}"
        sections = {step["benchmark"]: step["section"] for step in node["qualification"]["steps"]}
        for case in node["results"]:
            benchmark = case["params"]["benchmark"]
            factor = luck.setdefault((benchmark, case["params"].get("bytes")), rng.gauss(1, noise))
            factor *= speed(name, case, sections[benchmark])
            case["tflops"] = case["tflops"] and case["tflops"] * factor
            for metric in case["metrics"]:
                metric["value"] *= factor
        if change:
            change(name, node)
        (folder / f"{name}.json").write_text(json.dumps(node))
    return folder
