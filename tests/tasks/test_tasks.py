import json
import random
import re
from collections import Counter
from hashlib import sha256
from pathlib import Path

import pytest

from esopt import CluesConfig, EsoptError, GymConfig, SudokuConfig, make_task
from esopt.tasks import Problem, clues, sudoku_puzzles
from esopt.tasks.sudoku import SudokuEnv, parse_move
from esopt.tasks.sudoku_puzzles import blanks, draw, is_legal


def test_splits_never_share_a_seed_or_a_place():
    task = make_task(CluesConfig())
    seeds = [{p.seed for p in task.held_out_problems(split, 5000)} for split in ("eval", "validation")]
    seeds.append({p.seed for generation in range(50) for p in task.training_problems(0, generation, 100)})
    assert len(set.union(*seeds)) == sum(map(len, seeds))
    places = [*" ".join(clues.CLUE_PLACES.values()).split(), "attic", "barn"]
    assert len(places) == len(set(places))


@pytest.mark.parametrize("batch", [3, 7, 30])
def test_a_finite_set_is_played_in_whole_passes(batch):
    task = make_task(SudokuConfig(puzzles=7))
    played = [problem.seed for generation in range(7) for problem in task.training_problems(0, generation, batch)]
    assert all(sorted(played[start : start + 7]) == list(range(7)) for start in range(0, len(played), 7))
    assert played[:7] != played[7:14]
    assert Counter(problem.seed for problem in task.held_out_problems("eval", 21)) == dict.fromkeys(range(7), 3)


def test_eval_args_reach_only_evaluation():
    task = make_task(GymConfig(env="builtins:dict", args={"a": 1, "b": 1}, eval_args={"b": 2}))
    made = [task.factory(Problem(split, 0))() for split in ("train", "validation", "eval")]
    assert made == [{"a": 1, "b": 1}, {"a": 1, "b": 1}, {"a": 1, "b": 2}]


@pytest.mark.parametrize(("wrong_turns", "reward", "success"), [((), 1, True), ((1,), 0.75, False)])
def test_clues_pays_for_the_share_followed(wrong_turns, reward, success):
    env = make_task(CluesConfig(horizon=4)).factory(Problem("eval", 3))()
    clue = env.reset(seed=3)[0][-1]["content"]
    for turn in range(4):
        patterns = [form.format(place=r"(?P<place>\w+)", decoy=r"(?P<decoy>\w+)") for form in clues.FORMS]
        [match] = filter(None, (re.fullmatch(pattern, clue) for pattern in patterns))
        clue, paid, done, _, info = env.step(f"go {match['decoy' if turn in wrong_turns else 'place']}")
        assert done == (turn == 3)
    assert (paid, info["success"]) == (reward, success)


def test_the_generator_gives_the_authors_evaluation_file():
    generator = random.Random(sudoku_puzzles.PAPER_SEED)
    drawn = [draw(generator, 9, count) for count in [5, 10, 15, 20] * 64][128:]

    def compact(board):
        return "".join(str(digit or ".") for row in board for digit in row)

    lines = [
        {"id": f"eval-{index:06}", "source": "generated", "split": "eval", "mask_count": len(blanks(puzzle))}
        | {
            "puzzle": puzzle,
            "solution": solution,
            "puzzle_compact": compact(puzzle),
            "solution_compact": compact(solution),
        }
        for index, (puzzle, solution) in enumerate(drawn)
    ]
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    assert sha256(text.encode()).hexdigest() == "10b072c941f2716da1e047cc9068ee5765983c50ab16b6ffe356f59b03a26388"
    assert make_task(SudokuConfig(horizon=15)).data("eval") == [puzzle for puzzle, _ in drawn[2::4]]


@pytest.mark.parametrize("horizon", [5, 10, 15, 20])
def test_the_authors_file_loads_and_equals_the_generated_puzzles(real_data, horizon):
    loaded = sudoku_puzzles.load(str(real_data / "sudoku/train.jsonl"), 9, horizon)
    assert loaded == make_task(SudokuConfig(horizon=horizon)).data("train")


@pytest.mark.parametrize("size", [4, 6, 9])
def test_drawn_boards_are_legal_and_can_be_played_to_a_win(size):
    for seed in range(20):
        puzzle, solution = draw(random.Random(seed), size, 7)
        assert all(sorted(line) == list(range(1, size + 1)) for line in [*solution, *zip(*solution, strict=True)])
        env = SudokuEnv(puzzle)
        env.reset(seed=0)
        results = [env.step(f"set {r + 1} {c + 1} {solution[r][c]}")[1:4] for r, c in blanks(puzzle)]
        assert results == [(0, False, False)] * 6 + [(1, True, False)]
    task = make_task(SudokuConfig(size=size, horizon=7, puzzles=50))
    assert len({str(board) for split in ("train", "eval", "validation") for board in task.data(split)}) == 150


def test_ending_lost_games_early_changes_no_reward():
    def game(seed, end_early):
        generator = random.Random(seed)
        puzzle, solution = draw(generator, 6, generator.choice([3, 10, 24]))  # with 24 blanks, many solutions
        env, over = SudokuEnv(puzzle, end_early=end_early), False
        env.reset(seed=0)
        while not over:
            row, column = generator.choice(blanks(env.board))
            digit = solution[row][column] if generator.random() < 0.9 else generator.randint(1, 6)
            reply = f"set {row + 1} {column + 1} {digit}" if generator.random() < 0.45 else "hm"
            _, reward, terminated, truncated, _ = env.step(reply)
            over = terminated or truncated
        return reward, env.turn

    (rewards, turns), (early_rewards, early_turns) = (
        zip(*(game(seed, end_early) for seed in range(200)), strict=True) for end_early in (False, True)
    )
    assert rewards == early_rewards and 40 < sum(rewards) < 160
    assert sum(early_turns) < 0.8 * sum(turns)


def test_a_board_is_solvable_by_any_solution_not_only_the_drawn_one():
    assert sudoku_puzzles.solve([[4, 0, 0, 0], *[[0] * 4] * 3])[0][0] == 4
    assert sudoku_puzzles.solve([[1, 2, 0, 0], [0, 0, 3, 4], [0] * 4, [0] * 4]) is None  # legal so far, but stuck


def test_boxes_count():
    assert not is_legal([[(row + column) % 6 + 1 for column in range(6)] for row in range(6)])


def test_refused_moves_cost_a_turn_and_a_wrong_digit_stays():
    env = SudokuEnv([[0, 0, 3, 4], [3, 4, 1, 2], [2, 1, 4, 3], [4, 3, 2, 1]])
    assert "Last turn" not in env.reset(seed=0)[0][0]["content"]
    script = {
        "hm": "no move",
        "set 5 1 1": "from 1 to 4",
        "set 1 3 1": "given",
        "set 1 1 2": "You wrote 2 in r1c1",
        "set 1 1 1": "already filled",
    }
    for reply, feedback in script.items():
        [message], *result, _ = env.step(reply)
        assert feedback in message["content"] and result == [0, False, False]
    assert message["content"].endswith("Blank cells: r1c2") and "turn 5, 1 blanks left" in message["content"]
    assert env.step("pass")[1:4] == (0, False, True)
    env.reset(seed=0)
    env.step("set 1 1 2")
    assert env.step("set 1 2 1")[1:4] == (0, True, False)


@pytest.mark.parametrize("static_first", [False, True])
def test_the_order_of_the_prompt(static_first):
    env = make_task(SudokuConfig(static_first=static_first)).factory(Problem("train", 0))()
    env.reset(seed=0)
    prompt = env.step("")[0][0]["content"]
    middle = ["Original puzzle", "Last turn"] if static_first else ["Last turn", "Original puzzle"]
    assert re.findall("You are solving|Last turn|Original puzzle|Current board|Blank cells", prompt) == [
        "You are solving",
        *middle,
        "Current board",
        "Blank cells",
    ]


@pytest.mark.parametrize(
    ("reply", "move"),
    [
        ("set 3 5 7", (3, 5, 7)),
        ('set 1 1 1 or {"row": 2, "col": "3", "value": 4}', (2, 3, 4)),
        ('{"note": 1} {"r": 9, "c": 8, "v": 70}', (9, 8, 70)),
        ("Row 1 has 2 and 3.\nI place R3C5 = 7", (3, 5, 7)),
        ("1 2 3 are taken.\nAction: 4, 5, 6", (4, 5, 6)),
        ("After 10 tries: 4 5 6", (4, 5, 6)),
        ("set 0 5 7", None),
        ('{"row": 1e999, "col": null}', None),
        ("", None),
    ],
)
def test_parsing(reply, move):
    assert parse_move(reply) == move


def test_bad_puzzle_files_are_refused_by_line():
    puzzle = draw(random.Random(0), 9, 5)[0]
    for bad, cause in [(puzzle[1:], "9 lists of 9"), ([puzzle[0]] * 9, "repeats a digit")]:
        Path("p.jsonl").write_text(f"{json.dumps({'puzzle': puzzle})}\n{json.dumps({'puzzle': bad})}\n")
        with pytest.raises(EsoptError, match=f"line 2.*{cause}"):
            make_task(SudokuConfig(train="p.jsonl"))


def test_puzzles_load_from_a_csv_as_digits_or_lists():
    puzzle = draw(random.Random(0), 9, 5)[0]
    digits = "".join(str(digit) for row in puzzle for digit in row)
    Path("p.csv").write_text(f'puzzle,level\n{digits},a\n{digits.replace("0", ".")},b\n"{puzzle}",c\n')
    assert make_task(SudokuConfig(train="p.csv")).data("train") == [puzzle] * 3
    for rounded in (f"{float(digits):.5E}", digits[1:]):
        Path("p.csv").write_text(f"puzzle\n{rounded}\n")
        with pytest.raises(EsoptError, match=r"line 2.*A spreadsheet rounds"):
            make_task(SudokuConfig(train="p.csv"))
