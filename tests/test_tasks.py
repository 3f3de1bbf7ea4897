from dspark_mini.prompts import Prompt
from dspark_mini.training.task_writer import write_tasks

CODE = "def total(values):\n    result = 0\n    for value in values:\n        result += value\n"
CODE += "    print('the total is', result)\n    return result"
TEXT = "Tides rise and fall twice a day. The Moon pulls on the oceans. The Sun does too, but less."
TEXT += " When they line up, tides are at their highest."


def test_a_task_quotes_its_material_and_stays_in_its_split():
    for number in range(200):
        source = Prompt(f"Why are there tides? ({number})", "chat")
        for task in write_tasks([(source, TEXT)], seed=number):
            assert TEXT in task.text and (task.domain, task.split) == ("chat", source.split)


def test_code_to_be_fixed_has_a_slip_in_it():
    exchanges = [(Prompt(f"Add up {n}.", "code"), f"```python\n{CODE}\n```") for n in range(60)]
    texts = [task.text for task in write_tasks(exchanges)]
    to_fix = [text for text in texts if "Fix the bug" in text]
    assert to_fix and all("result = value" in text for text in to_fix)
    assert any(CODE in text for text in texts)


def test_a_response_with_too_little_material_gives_no_task():
    assert not list(write_tasks([(Prompt("Hi", "chat"), "Hello."), (Prompt("Hi", "code"), TEXT)]))
