"""Reads a finding's sentences back, and works out each of their claims again from plain rows.

This shares no code with the analysis. Each method that has a pattern checks the sentences of that form.
"""

import json
import math
import re
from collections import defaultdict
from contextlib import suppress
from statistics import median

from gemmrepro.report.analysis.environments import LIBRARY_NAMES

METRICS = {"largest": "max", "mean": "mean", "summed": "sum"}
VERSION = r"\d+\.\d(?: \(with (?:each of \d drivers|drivers? [\d., and]+)\))?"
PLACES = (
    rf"(?:[Oo]n the H\d00(?: and the H\d00)? under CUDA {VERSION}(?:(?:, | and ){VERSION})*"
    r"|[Ii]n all \d+ environments|[Uu]nder \d+ of the \d+ releases that a bisection tried"
    r"|under CUDA [\d.]+ with \w+ [\d.]+\d(?: and \w+ [\d.]+\d)?)"
)
PARTS = {
    "WHERE": rf"{PLACES}(?:, and {PLACES})*",
    "SHAPE": r"\d+ x \d+ x \d+(?: with \d+% sparsity)?|[a-z] = \d+(?:, [a-z] = \d+)+",
    "PLACE": r"H\d00, CUDA [\d.]+(?: with driver [\d.]+)?",
    "POINTS": r"[A-Za-z] = [\d, and to]*\d|[\d%, and to]+% sparsity"
    r"|all [\d,]+ values of [A-Z] from \d+ to \d+|[\d,]+ of [\d,]+ values of [A-Z] \(the first is \d+\)",
    "WHO": r"(?:(?:the simulated )?`[\w+-]+`|(?:[Oo]ur own version of [\w-]+'s kernel|\w+) \(`[\w+-]+`\)"
    r"|cuBLASLt|CUTLASS|cuBLAS|cuDNN)",
    "NUMBER": r"-?\d(?:[\d,]*\d)?(?:\.\d+)?(?:e[-+]\d+)?",
    "RELEASE": r"(?:PyTorch [\d.]+ and )?\w+ \d[\w.+]*\w(?: \(CUDA [\d.]+\))?",
}
PATTERNS = []


def claim(pattern):
    for name, part in PARTS.items():
        pattern = pattern.replace(f"<{name}>", f"({part})")

    def register(check):
        PATTERNS.append((re.compile(pattern), check))
        return check

    return register


def value_of(text):
    return float(text.replace(",", ""))


def assert_rounds_to(value, text):
    digits = text.partition("e")[0].replace(",", "").replace(".", "").lstrip("-0")
    assert math.isclose(float(f"{value:.{max(len(digits), 1)}g}"), value_of(text)), f"{value} is not {text}"


def name_in(who):
    return re.search(r"`(.*)`", who)[1] if "`" in who else who.lower()


class Reader:
    """It remembers the subjects, variant, shape and environment that the sentences so far were about."""

    def __init__(self, case, results, comparisons):
        self.symptom, self.series = case.symptom, {each.variant: each for each in case.series}
        self.controls = list(case.document.controls)
        self.repeats = defaultdict(list)
        for row in (row for row in results if row["status"] == "ok"):
            self.repeats[self.place(row), row["point"], row["implementation"]].append(row)
        self.rows = {job: rows[0] for job, rows in self.repeats.items()}
        self.failed = {(self.place(r), r["point"], r["implementation"]) for r in results if r["status"] == "failed"}
        self.pairs = {(self.place(r), r["point"], frozenset([r["left"], r["right"]])): r for r in comparisons}
        self.places = sorted({place for place, _, _ in self.rows})
        self.whole = {place for place in self.places if not re.search(r"\+(cublas|cudnn)", place[1])}
        self.drivers = {place: row["driver"] for (place, _, _), row in self.rows.items() if row["driver"]}
        self.subjects, self.variant = self.symptom.subjects, ""
        self.environment = self.point = self.environments = self.control = None
        self.examples = {}  # by variant: the environment and point of its example

    def read(self, text):
        """Checks each claim in turn. Returns the text in which it found none."""
        unread, position = [], 0
        while True:
            found = [(match, check) for pattern, check in PATTERNS if (match := pattern.search(text, position))]
            if not found:
                return " ".join([*unread, text[position:]])
            match, check = min(found, key=lambda each: (each[0].start(), -each[0].end()))
            unread.append(text[position : match.start()])
            try:
                check(self, *match.groups())
            except AssertionError as error:
                raise AssertionError(f"the rows do not bear out: {match[0]}") from error
            position = match.end()

    # What the rows say.

    def place(self, row):
        return row["machine"][:4].upper(), row["toolkit"]

    def row(self, name, place=None, point=None):
        return self.rows[place or self.environment, point or self.point, name]

    def is_wrong(self, row):
        return row["verdict"] == "defect" or row["permitted"] is False

    def is_steady(self, row):
        repeats = self.repeats[self.place(row), row["point"], row["implementation"]]
        return len({each["output_sha256"] for each in repeats}) == 1

    def figure(self, metric, subjects, place, point):
        if len(subjects) == 1:
            return self.row(subjects[0], place, point)[f"{METRICS[metric]}_error"]
        return self.pairs[place, point, frozenset(subjects)][f"{METRICS[metric]}_diff"]

    def ran(self, place, subjects=None):
        points = [point.name for point in self.series[self.variant].points]
        return {x for x in points if all((place, x, name) in self.rows for name in subjects or self.subjects)}

    def showing(self, place, subjects=None):
        subjects = subjects or self.subjects

        def shows(point):
            if len(subjects) == 1:
                return self.is_wrong(self.row(subjects[0], place, point))
            pair = self.pairs[place, point, frozenset(subjects)]
            differs = pair["not_close" if self.symptom.allclose else "differing"]
            return differs and all(pair[metric] > least for metric, least in self.symptom.above.items())

        return set(filter(shows, self.ran(place, subjects)))

    def own_points(self):
        seen = next(each for each in self.symptom.observations if each.at.variant == self.variant)
        return {point.name for point in self.series[self.variant].points if seen.at.matches(self.variant, point.axes)}

    def controlled(self):
        names = {job.name for job in self.series[self.variant].implementations}
        return tuple(f"{x}+{self.control}" if f"{x}+{self.control}" in names else x for x in self.subjects)

    # What the words say.

    def place_named(self, gpu, cuda, driver=None):
        toolkit = "host" if cuda == "13.0" else cuda
        return (
            (gpu, toolkit)
            if driver in (None, self.drivers.get((gpu, toolkit)))
            else (gpu, f"{toolkit}+driver-{driver}")
        )

    def named_places(self, text):
        """And how many of a bisection's releases are counted without being named."""
        places = set()
        if everywhere := re.match(r"[Ii]n all (\d+)", text):
            assert int(everywhere[1]) == len(self.whole)
            places = set(self.whole)
        on_machines = rf"[Oo]n the (H\d00(?: and the H\d00)?) under CUDA ((?:{VERSION}|, | and )+)"
        for gpus, versions in re.findall(on_machines, text):
            for gpu in re.findall(r"H\d00", gpus):
                for version in re.findall(VERSION, versions):
                    places |= self.with_its_drivers(gpu, *version.partition(" ")[::2])
        if named := re.search(r"under CUDA ([\d.]+) with (.+)", text):
            releases = [part.split()[1] for part in named[2].split(" and ")]
            (place,) = [each for each in self.places if re.findall(r"\d[\d.]+", each[1]) == [named[1], *releases]]
            return places | {place}, 0
        single = re.search(r"(\d+) of the (\d+) releases", text)
        assert not single or int(single[2]) == len(self.places) - len(self.whole)
        return places, int(single[1]) if single else 0

    def with_its_drivers(self, gpu, cuda, bracket):
        plain = self.place_named(gpu, cuda)
        every = {place for place in self.whole if (place[0], place[1].partition("+")[0]) == plain}
        if drivers := re.findall(r"\d+\.[\d.]+", bracket):
            return {self.place_named(gpu, cuda, driver) for driver in drivers}
        assert len(every) == int(re.search(r"\d", bracket)[0]) if bracket else len(every) <= 1
        return every or {plain}

    def assert_places(self, text, expected):
        whole = set(expected) & self.whole
        named = set(expected) if len(expected) - len(whole) == 1 else whole
        assert self.named_places(text) == (named, len(expected) - len(named))

    def assert_points(self, text, expected):
        points = self.series[self.variant].points
        axis = "sparsity" if "sparsity" in text else re.search(r"\b[MNKl]\b", text)[0].lower()
        values = sorted(point.axes[axis] for point in points if point.name in expected)
        numbers = [int(each.replace(",", "")) for each in re.findall(r"\d+(?:,\d{3})*", text)]
        if text.startswith("all"):
            assert numbers == [len(values), values[0], values[-1]] and len(values) == len(points)
        elif "values of" in text:
            assert numbers == [len(values), len(points), values[0]]
        else:
            ranges = re.findall(r"(\d+)%?(?: to (\d+))?", text)
            assert values == [x for low, high in ranges for x in range(int(low), int(high or low) + 1)]

    def go_to(self, shape, place, variant=None):
        self.variant = self.variant if variant is None else variant
        self.environment = self.place_named(*re.findall(r"H\d00|\d+\.[\d.]+", place))
        self.point = self.point_of(shape)

    def point_of(self, shape):
        sizes = [int(each) for each in re.findall(r"\d+", shape)]
        points = self.series[self.variant].points
        return next(x.name for x in points if list(x.axes.values()) == sizes)

    def release(self, text, gpu="H100"):
        name, version, *toolkit = text.rpartition(" and ")[2].replace("(CUDA ", "").rstrip(")").split()
        if not toolkit:
            alike = [place for place in self.places if place[1].endswith(f"-{version}")]
            return min(alike, key=lambda place: place[0] != gpu)
        place = gpu, "host" if toolkit == ["13.0"] else toolkit[0]
        loaded = [x for key, row in self.rows.items() if key[0] == place for x in row["libraries"]]
        assert (name, version) in {(LIBRARY_NAMES.get(x["name"]), x["version"]) for x in loaded}
        return place

    # The claims.

    @claim(r"(?:In|This is for) the variant `([\w-]+)`(?: \(.*?\))?")
    def in_variant(self, name):
        self.subjects, self.variant = self.symptom.subjects, name
        self.environment, self.point = self.examples.get(name, (None, None))

    @claim(r"ticket is reproduced <WHERE>\.")
    def reproduced(self, where):
        self.assert_places(where, [place for place in self.places if self.showing(place) & self.own_points()])

    @claim(r"symptom shows at other shapes than its own, <WHERE>\.")
    def nearby(self, where):
        self.subjects = self.symptom.subjects
        self.environments = [place for place in self.places if self.showing(place)]
        self.assert_places(where, self.environments)
        assert not any(self.showing(place) & self.own_points() for place in self.places)

    @claim(r"switched on by hand\. That gives the symptom <WHERE>\.")
    def forced(self, where):
        self.assert_places(where, [place for place in self.places if self.showing(place, self.symptom.forced)])

    @claim(r"There the ticket's calls give the same bits at its own <POINTS>")
    def clean_at_own(self, points):
        self.assert_points(points, self.own_points())
        pair = frozenset(self.symptom.subjects)
        assert all(self.pairs[place, x, pair]["identical"] for place in self.environments for x in self.own_points())

    @claim(r"At <SHAPE> \(<PLACE>\), <WHO> and <WHO> differ")
    def difference(self, shape, place, one, other):
        self.go_to(shape, place)
        self.subjects = name_in(one), name_in(other)
        self.examples.setdefault(self.variant, (self.environment, self.point))
        assert self.point in self.showing(self.environment)
        assert not any(self.is_wrong(self.row(name)) for name in self.subjects)

    @claim(
        r"At <SHAPE> \(<PLACE>\), <WHO> returns (NaN|\S+) for `([\w.]+)(\[[\d, ]+\])`, where the right answer is "
        r"<NUMBER>(?:\. It differs from <WHO>)?"
    )
    def wrong_element(self, shape, place, who, got, output, index, exact, other):
        self.go_to(shape, place)
        self.subjects = tuple(map(name_in, filter(None, [who, other])))
        self.examples.setdefault(self.variant, (self.environment, self.point))
        row = self.row(self.subjects[0])
        element = json.loads(row["element"])
        assert self.is_wrong(row) and self.point in self.showing(self.environment)
        assert (row["output"] or "out", element["index"]) == (output, json.loads(index))
        assert (f"{element['got']:.9g}", f"{element['exact']:.9g}") == (got.lower(), exact)

    @claim(r"has NaN or infinity in <NUMBER> elements of `([\w.]+)`")
    def not_finite_in(self, count, output):
        row = self.row(self.subjects[0])
        assert (row["non_finite"], row["output"]) == (value_of(count), output)

    @claim(r"At <POINTS>, <WHERE>, up to <NUMBER> of (?:the output|`[\w.]+`)'s <NUMBER> elements are NaN or infinite")
    def not_finite(self, points, where, most, size):
        (place,), _ = self.named_places(where)
        rows = [row for point in self.ran(place) if (row := self.row(self.subjects[0], place, point))["non_finite"]]
        self.assert_points(points, {row["point"] for row in rows})
        worst = max(rows, key=lambda row: row["non_finite"])
        sizes = json.loads(worst["sizes"])
        elements = math.prod(sizes[axis] for axis in ("bhld" if worst["output"] else "mn"))
        assert (worst["non_finite"], elements) == (value_of(most), value_of(size))

    @claim(r"`([\w-]+)` leaves out K mod splits terms.*? (?:all|the) <NUMBER> of its (?:<NUMBER> )?wrong outputs")
    def loss(self, name, count, total):
        wrong = [row for key, row in self.rows.items() if key[2] == name and self.is_wrong(row)]
        counted = [
            row for row in wrong if {"terms", "equal-terms"} & {x["code"] for x in json.loads(row["reasons"] or "[]")}
        ]
        assert (len(counted), len(wrong)) == (value_of(count), value_of(total or count))
        # Each term of the main sweep is 1.
        assert all(row["max_error"] == row["k"] % row["split_k"] for row in wrong if not row["variant"])

    @claim(r"At <SHAPE> \(<PLACE>\)(?: in the variant `([\w-]+)`)?, (?=both sides|neither has)")
    def explained(self, shape, place, variant):
        self.go_to(shape, place, variant or "")
        self.subjects = self.symptom.subjects

    @claim(r"At <SHAPE> \(<PLACE>\), <WHO> (has a defect|is wrong: it uses lower precision that its settings forbid)\.")
    def diagnosed(self, shape, place, who, verdict):
        self.go_to(shape, place)
        row = self.row(name_in(who))
        assert row["verdict"] == "defect" if verdict == "has a defect" else row["permitted"] is False

    @claim(
        r"(?:with|and|has|have) a (largest|mean|summed) (?:difference|error) of <NUMBER>(?! against)"
        r"(?=[.,]| and a| in `)"
    )
    def size(self, metric, number):
        assert_rounds_to(self.figure(metric, self.subjects, self.environment, self.point), number)

    @claim(r"It (?:fails in (\d+) of|ran) (\d+) (?:runs \(\d+%\)|times)")
    def repeated(self, faulty, runs):
        rows = self.repeats[self.environment, self.point, self.subjects[0]]
        assert (sum(map(self.is_wrong, rows)), len(rows)) == (int(faulty or 0), int(runs))

    @claim(r"The ticket reports <NUMBER>(?: and <NUMBER>)?( at its own shape)?")
    def tickets_figure(self, one, other, elsewhere):
        assert [value_of(each) for each in (one, other) if each] == list(self.symptom.reported.values())
        assert (self.point in self.own_points()) != bool(elsewhere)

    @claim(r", as the ticket says")
    def same_figure(self):
        assert self.point in self.own_points()
        for word, metric in METRICS.items():
            if reported := self.symptom.reported.get(f"{metric}_diff"):
                assert round(self.figure(word, self.subjects, self.environment, self.point), 2) == reported

    @claim(r"All (\d+) of the ticket's figures come out to the last digit")
    def every_figure(self, count):
        assert int(count) == len(self.symptom.observations)
        for seen in self.symptom.observations:
            point = next(x.name for x in self.series[""].points if seen.at.matches("", x.axes))
            assert round(self.figure("summed", seen.subjects, self.environment, point), 2) == seen.reported["sum_diff"]

    @claim(r"<WHO> (?:has a defect|uses lower precision than its settings allow) at <POINTS>(?:, <WHERE>)?\.")
    def fault(self, who, points, where):
        places = self.named_places(where)[0] if where else [self.environment]
        for place in places:
            self.assert_points(points, self.showing(place, (name_in(who),)))

    @claim(r"<WHO> (has a defect|uses lower precision|is within rounding), with a largest error of <NUMBER> against")
    def standing(self, who, verdict, number):
        row = self.row(name_in(who))
        assert row["verdict"] == {"has": "defect", "uses": "reduced-precision", "is": "rounding"}[verdict.split()[0]]
        assert_rounds_to(row["max_error"], number)

    @claim(r"both sides are right")
    def both_right(self):
        assert {self.row(name)["verdict"] for name in self.subjects} == {"rounding"}

    @claim(r"<WHO> uses lower precision, which its settings allow")
    def allowed(self, who):
        row = self.row(name_in(who))
        assert (row["verdict"], row["permitted"]) == ("reduced-precision", True)

    @claim(r"<WHO> has a mean error of <NUMBER> and <WHO> of <NUMBER>, so (they are about as|`[\w-]+` is the less) acc")
    def accuracy(self, worse, larger, better, smaller, conclusion):
        for who, number in ((worse, larger), (better, smaller)):
            row = self.row(name_in(who))
            share_of_zeros = 1 - 3584 / 4608 if row["padding"] is not None else 0  # padded-linear's two widths
            assert_rounds_to(row["mean_error"] / (1 - share_of_zeros), number)
        is_clear = value_of(larger) > 1.2 * value_of(smaller)
        assert conclusion == (f"{worse} is the less" if is_clear else "they are about as")

    @claim(r"At <SHAPE>(?: in the variant `([\w-]+)`)?: QUOTED")
    def quoted_cause(self, shape, variant):
        self.variant = variant or ""
        self.point = self.point_of(shape)

    @claim(
        r"<WHERE>, `[\w-]+` is wrong where (.*?)\. That is so at all (\d+) such shapes that ran, and at none of the "
        r"other <NUMBER>"
    )
    def rule(self, where, condition, inside, outside):
        (place,), _ = self.named_places(where)
        python = re.sub(
            r"(floor\(K / splits\)|K / \d+|K) is (a|no) multiple of (\w+)", r"(\1 % \3 == 0) is \2", condition
        )

        def holds(point):
            row = self.row(self.subjects[0], place, point)
            names = json.loads(row["sizes"]) | {
                "M": row["m"],
                "K": row["k"],
                "splits": row["split_k"] or 1,
                "floor": math.floor,
            }
            return eval(python.replace(" = ", " == "), names | {"a": True, "no": False})

        assert set(filter(holds, self.ran(place))) == self.showing(place)
        assert (len(self.showing(place)), len(self.ran(place))) == (int(inside), int(inside) + value_of(outside))

    @claim(
        r"<WHERE>, (`[\w-]+` (?:is|and `[\w-]+` are) wrong"
        r"|(?:`[\w-]+` against `[\w-]+`(?: and )?)+ shows? the symptom) at <POINTS>"
        r"(?:, and not at (?:the other <NUMBER>|<POINTS>))?"
    )
    def spread(self, where, pairs, points, others, clean):
        for place in self.named_places(where)[0]:
            alone = [(name,) for name in re.findall(r"`(.*?)`", pairs)]
            for subjects in re.findall(r"`([\w-]+)` against `([\w-]+)`", pairs) or alone:
                rest = self.ran(place, subjects) - self.showing(place, subjects)
                self.assert_points(points, self.showing(place, subjects))
                if clean:
                    self.assert_points(clean, rest)
                else:
                    assert len(rest) == value_of(others or "0")

    @claim(r"only if the (\w+) difference is above <NUMBER>")
    def threshold(self, metric, number):
        assert self.symptom.above == {f"{METRICS[metric]}_diff": value_of(number)}

    @claim(r"only if the pair fails `allclose\(atol=(.*?), rtol=(.*?)\)`")
    def allclose(self, atol, rtol):
        assert (self.symptom.allclose.atol, self.symptom.allclose.rtol) == (float(atol), float(rtol))

    @claim(r"(?:For|the same change for) `([\w-]+)`(?: against `([\w-]+)`)?")
    def other_subjects(self, *subjects):
        self.subjects = tuple(filter(None, subjects))

    @claim(
        r"tested on the H100, the last (?:good one|without the symptom) is <RELEASE>, and the first (?:bad one|with "
        r"it) is <RELEASE>"
    )
    def begins(self, good, bad):
        self.boundary(good, bad)

    @claim(r"(?:tested on the (H\d00), the )?symptom (?:still )?shows in <RELEASE>, and is gone in <RELEASE>")
    def ends(self, gpu, bad, good):
        self.boundary(good, bad, gpu or "H100")

    @claim(r"Those two were compared only at <POINTS>")
    def compared_at(self, points):
        self.assert_points(points, self.ran(self.environments[0]) & self.ran(self.environments[1]))

    def boundary(self, good, bad, gpu="H100"):
        self.environments = without, showing = self.release(good, gpu), self.release(bad, gpu)
        assert self.showing(showing) and self.ran(without) and not self.showing(without)
        if "CUDA" not in good:  # no release that was tried may lie between the two
            tried = [place for place in self.places if place[0] == gpu and place not in self.whole]
            order = sorted(tried, key=lambda place: [*map(int, re.findall(r"\d+", place[1]))])
            assert abs(order.index(without) - order.index(showing)) == 1

    @claim(r"symptom is gone again in <RELEASE>")
    def free_of_it(self, *releases):
        for place in map(self.release, filter(None, releases)):
            assert self.ran(place) and not self.showing(place)

    @claim(r"With <RELEASE>, at <SHAPE>, (.*?\w`?)\.(?= |$)")
    def switches(self, release, shape, text):
        place, point = self.release(release), self.point_of(shape)
        for name, changes in re.findall(r"`([\w-]+)` changes (.*?)(?=, and `[\w-]+` changes|$)", text):
            new = self.row(name, place, point)
            earlier = [x for key, x in self.rows.items() if key[1:] == (point, name) and key[0] != place]
            for fact, before, after in re.findall(
                r"(kernel|parts of K|scheme) from `?([\w:-]+)`? to `?([\w:-]+)", changes
            ):
                column = {"kernel": "kernels", "parts of K": "split_k", "scheme": "reduction"}[fact]
                assert after in str(new[column]) and any(before in str(old[column]) for old in earlier)

    @claim(
        r"From (?:CUDA|driver|the) ([\w.]+) to (?:CUDA|driver|the) ([\w.]+)"
        r"(?: under CUDA (\d+\.\d))?(?: on the (H\d00))?, "
        r"(?:no bit changed in|<NUMBER> of) <NUMBER> outputs(?: changed)?(?:, all from ([^.]+))?\."
        r"(?: Of those,(?: <NUMBER> became wrong)?(?: and)?(?: <NUMBER> became right)?\.)?"
        r"(?: The driver compiled the kernels of <NUMBER> of the [\d,]+ from PTX)?"
        r"(?:\.? That leaves out <NUMBER> outputs? whose bits change from run to run)?"
    )
    def step(self, before, after, cuda, gpu, changed, total, names, wrong, right, ptx, left_out):
        ends = [(gpu, cuda, end) if gpu and cuda else (gpu, end) if gpu else (end, cuda) for end in (before, after)]
        old, new = (
            {key[1:]: row for key, row in self.rows.items() if key[0] == place and row["origin"] == "measured"}
            for place in (self.place_named(*end) for end in ends)
        )
        pairs = [(old[job], new[job]) for job in old.keys() & new.keys()]
        assert value_of(left_out or "0") == sum(not all(map(self.is_steady, pair)) for pair in pairs)
        pairs = [pair for pair in pairs if all(map(self.is_steady, pair))]
        differing = [(x, y) for x, y in pairs if x["output_sha256"] != y["output_sha256"]]
        turns = [self.is_wrong(y) - self.is_wrong(x) for x, y in differing]
        counts = [len(differing), len(pairs), turns.count(1), turns.count(-1)]
        assert counts == [value_of(each or "0") for each in (changed, total, wrong, right)]
        assert not names or set(re.findall("`(.*?)`", names)) == {x["implementation"] for x, _ in differing}
        if gpu and cuda:
            assert value_of(ptx or "0") == sum(bool(x["ptx"]) for x, _ in pairs)
            assert all((x["libraries"], x["container"]) == (y["libraries"], y["container"]) for x, y in pairs)

    @claim(r"It ran only <WHERE>, so")
    def only_one(self, where):
        self.assert_places(where, [place for place in self.places if self.ran(place)])

    @claim(r"shows under every version tested, which is <WHERE>")
    def every_version(self, where):
        tested = [place for place in self.places if self.ran(place)]
        assert all(map(self.showing, tested))
        self.assert_places(where, tested)

    @claim(r"The bits of (.*?) are the same in each")
    def steady(self, names):
        for name in re.findall(r"`(.*?)`", names):
            hashes = defaultdict(set)
            for (_, point, implementation), row in self.rows.items():
                if implementation == name and row["variant"] == self.variant:
                    hashes[point].add(row["output_sha256"])
            assert all(len(each) == 1 for each in hashes.values())

    @claim(r"<WHERE>,(?= that | the same change| the case's)")
    def control_ran(self, where):
        self.environments = self.named_places(where)[0]

    @claim(r"(makes the two outputs equal|removes the symptom|fixes it)(?: at all <NUMBER> shapes that ran)?")
    def removes(self, effect, count):
        def cures(place):
            after = self.controlled()
            if (
                after == self.subjects
                or len(self.ran(place, after)) != value_of(count or "1")
                or self.showing(place, after)
            ):
                return False
            pairs = (self.pairs[place, point, frozenset(after)] for point in self.ran(place, after))
            return effect != "makes the two outputs equal" or all(pair["identical"] for pair in pairs)

        for control in self.controls:
            self.control = control
            if all(self.showing(place) and cures(place) for place in self.environments):
                return
        raise AssertionError("no control does that")

    @claim(
        r"the (largest|mean|summed) (?:difference|error)(?: at the worst shape)? (?:goes from <NUMBER> "
        r"to|stays at) <NUMBER>"
    )
    def shrinks(self, metric, before, after):
        def largest(subjects):
            places = [(x, y) for x in self.environments for y in self.showing(x) | self.showing(x, self.controlled())]
            return max(self.figure(metric, subjects, *each) for each in places)

        for control in self.controls:
            self.control = control
            with suppress(AssertionError):
                assert_rounds_to(largest(self.subjects), before or after)
                assert_rounds_to(largest(self.controlled()), after)
                return
        raise AssertionError("no control does that")

    @claim(
        r"call takes (?:<NUMBER> to <NUMBER> times as long, and )?(?:<NUMBER> times|about as "
        r"long)|call is <NUMBER> times faster"
    )
    def cost(self, least, most, middle, faster):
        ratios = [
            self.row(new, place, point)["time_ms"] / self.row(old, place, point)["time_ms"]
            for place in self.environments
            for point in self.showing(place)
            for old, new in zip(self.subjects, self.controlled(), strict=True)
            if old != new
        ]
        assert bool(least) == (max(ratios) > 1.5 * min(ratios))
        said = [(min(ratios), least), (max(ratios), most), (median(ratios), middle), (1 / median(ratios), faster)]
        for value, number in said:
            if number:
                assert_rounds_to(value, number)
        assert middle or faster or 1 / 1.1 <= median(ratios) <= 1.1

    @claim(r"`([\w-]+)` is right at <POINTS>, <WHERE>\.(?: That is with \w+ (\d[\w.+, ]*)\.(?= |$))?")
    def clean_run(self, name, points, where, versions):
        clean = [x for x in self.whole if self.ran(x, (name,)) and not self.showing(x, (name,))]
        self.assert_places(where, clean)
        for place in clean:
            self.assert_points(points, self.ran(place, (name,)))
        rows = (row for key, row in self.rows.items() if key[0] in clean and key[2] == name)
        assert set(re.split(", | and ", versions)) <= {each["version"] for row in rows for each in row["libraries"]}

    @claim(
        r"`([\w-]+)` is right at <POINTS> with (?:cuBLAS|cuDNN) (\d[\d., and]*?)"
        r"(?:, and PyTorch [\d.]+)?\. No other shape ran there"
    )
    def clean_releases(self, name, points, versions):
        for place in (self.release(f"cuBLAS {version}") for version in re.split(", | and ", versions)):
            assert not self.showing(place, (name,))
            self.assert_points(points, self.ran(place, (name,)))

    @claim(r"At <POINTS> they differ, but by less than the symptom")
    def lesser(self, points):
        pair = frozenset(self.subjects)
        differing = {x for x in self.ran(self.environment) if not self.pairs[self.environment, x, pair]["identical"]}
        self.assert_points(points, differing - self.showing(self.environment))

    @claim(r"`([\w-]+)` crashes at <POINTS>")
    def crashes(self, name, points):
        self.assert_points(points, {key[1] for key in self.failed if (key[0], key[2]) == (self.environment, name)})

    @claim(r"^(`[\w-]+`(?: against `[\w-]+`)?) (shows|is free of) the symptom at <POINTS>")
    def evidence(self, subjects, verb, points):
        self.subjects = tuple(re.findall(r"`(.*?)`", subjects))
        showing = self.showing(self.environment)
        self.assert_points(points, showing if verb == "shows" else self.ran(self.environment) - showing)

    @claim(r"At <SHAPE> (the bits are the same|(?=it has|they have))")
    def at_shape(self, shape, same_bits):
        self.point = self.point_of(shape)
        assert not same_bits or self.pairs[self.environment, self.point, frozenset(self.subjects)]["identical"]
