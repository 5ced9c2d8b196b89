"""Made-up tasks in Mind2Web's format."""

import json

PAGE = """<html backend_node_id="1"><body backend_node_id="2"><script>var a = "<a>";</script>
<a backend_node_id="3"><img backend_node_id="4" alt="Home"><text backend_node_id="5">page &amp; news</text></a>
<input backend_node_id="6" type="search" placeholder="City" name="q"/><input backend_node_id="7" type="hidden">
<select backend_node_id="8" aria_label="Guests"><option backend_node_id="9"><text>Two</text></option></select>
<div backend_node_id="10"><text backend_node_id="11">Only text</text></div>
<div backend_node_id="12" role="button"><span backend_node_id="13"><text>Find   hotels</text></span></div>
</body></html>"""


def action(op, node, value="", page=PAGE):
    candidates = [{"backend_node_id": str(node)}] if node else []
    operation = {"op": op, "value": value}
    return {"cleaned_html": page, "raw_html": page, "operation": operation, "pos_candidates": candidates}


def record(name, *steps):
    """Each step is (description, action)."""
    steps = steps or (
        ("[searchbox]  City -> TYPE: São Paulo", action("TYPE", 6, "São Paulo")),
        ("[combobox]  Guests -> SELECT: Two", action("SELECT", 8, "Two")),
        ("[span]  Find hotels -> HOVER", action("HOVER", 13)),
    )
    texts, actions = zip(*steps, strict=True)
    return {"annotation_id": name, "confirmed_task": name, "action_reprs": texts, "actions": actions}


def write(folder, **splits):
    splits = {"train": [record("Book a hotel"), record("Rent a car")], "test_task": [record("Find a room")]} | splits
    for name, records in splits.items():
        (folder / name).mkdir(parents=True)
        (folder / name / f"{name}_0.json").write_text(json.dumps(records))
    return folder
