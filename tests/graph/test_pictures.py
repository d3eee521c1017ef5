"""Plans as pictures and as text."""

import itertools
import random
from xml.etree import ElementTree

import pytest

from fnmesh.reports.plans import Plan
from fnmesh_graph.pictures import labels, svg
from fnmesh_graph.pictures.layout import BOX_HEIGHT, BOX_WIDTH, Layout
from fnmesh_graph.pictures.overview import Overview
from fnmesh_protos.v1 import mesh_pb2

LABEL_WIDTH = 120


def device(task):
    return f"/job:worker/replica:0/task:{task}/device:CPU:0"


def add(plan, name, op, task, *inputs, size=-1):
    plan.nodes.add(
        name=name, op=op, device=device(task), reason="why", inputs=inputs, input_bytes=[size] * len(inputs)
    )
    return name


def network():
    """Named as Keras names a ResNet, with its third stage on another worker."""
    plan, x = mesh_pb2.Plan(function="network"), "x"
    for stage, block in itertools.product(range(3), range(6)):
        skipped, task = x, stage // 2
        for layer in range(3):
            scope = f"call/net/conv{stage}_block{block}_{layer}_conv"
            kernel = add(
                plan, f"{scope}/convolution/ReadVariableOp", "ReadVariableOp", task, "kernel", size=4
            )
            x = add(plan, f"{scope}/convolution", "Conv2D", task, x, kernel, size=3 << 20)
        x = add(plan, f"call/net/conv{stage}_block{block}_add/Add", "AddV2", task, x, skipped, size=3 << 20)
    plan.transfers.add(tensor="Add:0", source=device(0), destination=device(1), bytes=3 << 20)
    return plan


def tangle(seed):
    chance, plan, names = random.Random(seed), mesh_pb2.Plan(), []
    tasks, task = chance.randint(1, 4), 0
    for i in range(chance.choice([8, 20, 150])):
        task = chance.randrange(tasks) if chance.random() < 0.15 else task
        scope = "".join(chance.choices(["a/", "b_", "c/", f"layer{i // 10}/"], k=chance.randrange(3)))
        inputs = chance.sample(names[-12:], min(len(names), chance.randrange(3)))
        names.append(add(plan, f"{scope}n{i}", "Op", task, *inputs, size=chance.choice([-1, 400])))
    return plan


def texts(plan):
    return ["".join(text.itertext()) for text in ElementTree.fromstring(svg.draw(plan)).findall(".//{*}text")]


def test_a_network_is_shown_by_its_blocks():
    blocks = [f"conv{stage}_block{block}_*" for stage in range(3) for block in range(6)]
    shown = texts(network())
    assert [text for text in shown if text.startswith("conv")] == blocks
    assert (shown.count("3 MiB"), shown.count("1 tensor, 3 MiB")) == (16, 1)
    assert "126 nodes on 2 devices, 1 transfer of 3 MiB" in shown
    lines = [" ".join(line.split()) for line in str(Plan.from_proto(network())).splitlines()]
    assert "conv2_block0_* 7 3 Conv2D, 1 AddV2 task:1 CPU:0 why 3 MiB" in lines
    assert "Add:0 task:0 CPU:0 task:1 CPU:0 3 MiB" in lines


@pytest.mark.parametrize("seed", range(40))
def test_groups_hold_every_node_once_and_edges_point_forwards(seed):
    plan = tangle(seed)
    overview = Overview(plan)
    grouped = [(node.name, group.device) for group in overview.groups for node in group.nodes]
    assert sorted(grouped) == sorted((node.name, node.device) for node in plan.nodes)
    assert all(overview.groups.index(e.source) < overview.groups.index(e.target) for e in overview.edges)


@pytest.mark.parametrize("seed", range(40))
def test_nothing_covers_a_box_or_a_label_and_every_transfer_is_drawn(seed):
    def overlap(a, b):
        return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]

    overview = Overview(tangle(seed))
    layout = Layout(overview, 0, lambda edge: LABEL_WIDTH)
    boxes = [(box.left, box.top, box.left + BOX_WIDTH, box.top + BOX_HEIGHT) for box in layout.boxes]
    middles = [route.label for route in layout.routes]
    pills = [(x - LABEL_WIDTH // 2, y - 7, x + LABEL_WIDTH // 2, y + 7) for x, y in middles]
    assert not any(overlap(a, b) for a, b in itertools.combinations(boxes + pills, 2))
    assert {edge for edge in overview.edges if edge.is_transfer} <= {route.edge for route in layout.routes}
    for route in layout.routes:
        for box, (x, y), side in (
            (route.source, route.points[0], BOX_HEIGHT),
            (route.target, route.points[-1], 0),
        ):
            assert y == box.top + side and box.left <= x <= box.left + BOX_WIDTH
        for (x1, y1), (x2, y2) in itertools.pairwise(route.points):
            assert x1 == x2 or y1 == y2
            assert not any(overlap((min(x1, x2), y1, max(x1, x2), y2), box) for box in boxes)


def test_a_plan_of_thousands_of_stages_is_cut_short():
    plan = mesh_pb2.Plan()
    for i in range(2000):
        add(plan, f"n{i}", "Neg", i % 2, f"n{i - 1}", size=4)
        plan.transfers.add(tensor=f"n{i}", source=device(i % 2), destination=device(1 - i % 2), bytes=i)
    assert "The last 1,700 nodes did not fit." in texts(plan)
    text = str(Plan.from_proto(plan))
    assert "The largest 20 of 2,000 transfers" in text and "1,900 more" in text
    assert len(text.splitlines()) < 150


def test_any_name_makes_valid_xml_and_an_empty_plan_draws():
    plan = mesh_pb2.Plan(function="\0\ufffe</svg>")
    assert texts(plan)[0] == "Plan of ??</svg>"
    add(plan, "\x1b" + "名" * 500, "<Op>", 0)
    assert max(map(len, texts(plan))) < 50


def test_unknown_bytes_are_none_and_never_pass_for_a_total():
    plan = mesh_pb2.Plan(transfers=[{"bytes": -1}, {"bytes": 0}])
    plan.nodes.add(name="n", inputs=["a", "b"], input_bytes=[8, -1])
    read = Plan.from_proto(plan)
    assert ([item.bytes for item in read.transfers], read.nodes[0].input_bytes) == ([None, 0], (8, None))
    assert "8 B, ?" in str(read)
    totals = [labels.total_size(sizes) for sizes in ([-1], [1536, -1], [1000], [1 << 30, 1 << 29])]
    assert totals == ["", "≥ 1.5 KiB", "1000 B", "1.5 GiB"]


def test_a_body_hangs_from_its_loop():
    plan = mesh_pb2.Plan()
    plan.nodes.add(name="while", op="_While")
    add(plan, "while/body/Sin", "Sin", 0, "an argument of the body")
    (edge,) = Overview(plan).edges
    assert (edge.source.name, edge.target.name, edge.is_transfer) == ("while", "while/body/Sin", False)
    assert "across devices" in texts(plan)
