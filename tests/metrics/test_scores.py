import pytest
import sacrebleu
from scipy.stats import binomtest

from hf_lmtools.metrics.answers import accuracy, rouge_l, wrong_language
from hf_lmtools.metrics.score import Proportion, Score
from hf_lmtools.metrics.translation import bleu, chrf_plus_plus
from tests.tiny import ENGLISH, FRENCH, GERMAN

OUTPUTS = [text.replace("a ", "the ") for text in ENGLISH]


def test_translation_scores_are_sacrebleus():
    assert bleu(OUTPUTS, ENGLISH, "en").value == pytest.approx(sacrebleu.corpus_bleu(OUTPUTS, [ENGLISH]).score)
    score = chrf_plus_plus(OUTPUTS, ENGLISH, "en")
    assert score.value == pytest.approx(sacrebleu.corpus_chrf(OUTPUTS, [ENGLISH], word_order=2).score)
    assert "nw:2" in score.signature and score.interval()[0] < score.value < score.interval()[1]


@pytest.mark.parametrize(
    ("language", "output", "reference"),
    [
        ("zho_Hans", "一只狗在雪地里跑", "一只猫在雪地里跑"),
        ("ja", "犬が雪の中を走る", "猫が雪の中を走る"),
        ("th", "สุนัขวิ่งในหิมะ", "แมววิ่งในหิมะ"),
        ("ru", "Собака быстро бежит по снегу", "Кошка быстро бежит по снегу"),
        ("bn", "কুকুর খুব দ্রুত বরফে দৌড়ায়", "বিড়াল খুব দ্রুত বরফে দৌড়ায়"),
    ],
)
def test_one_wrong_word_costs_a_little_in_every_script(language, output, reference):
    for metric in (bleu, rouge_l):
        assert 50 < metric([output], [reference], language).value < 95
        assert metric([reference], [reference], language).value == pytest.approx(100)


@pytest.mark.parametrize(
    ("language", "output", "right", "wrong"),
    [
        ("en", "2 + 3 makes $1,250.00.", "1250", "3"),
        ("de", "Es sind 1.250 Euro.", "1250", "1,25"),
        ("de", "Es sind 3,5 kg.", "3,5", "35"),
        ("fr", "Cela fait 70\N{NARROW NO-BREAK SPACE}000 $.", "70000", "70"),
        ("ru", "Ответ: 70 000.", "70000", "0"),
        ("bn", "উত্তর ১,২৫০।", "1250", "250"),
        ("th", "คำตอบคือ ๑๘", "18", "8"),
        ("zh", "答案是18。", "18", "8"),
        ("en", "It falls to -4.", "-4", "4"),
        ("en", "That is 9-4", "4", "-4"),
    ],
)
def test_the_last_number_is_read_as_its_language_writes_it(language, output, right, wrong):
    assert accuracy([output] * 2 + ["none"], [right, wrong, right], language).statistics[:, 0].tolist() == [1, 0, 0]


def test_answers_in_another_language_are_counted():
    outputs = [GERMAN[1], ENGLISH[1], FRENCH[3], "417"]
    assert wrong_language(outputs, "de", ["en"]).statistics[:, 0].tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("right", [0, 7, 20])
def test_a_shares_interval_is_wilsons(right):
    expected = binomtest(right, 20).proportion_ci(method="wilson")
    interval = Proportion.mean_of([1] * right + [0] * (20 - right), "").interval()
    assert interval == pytest.approx([100 * expected.low, 100 * expected.high], abs=0.01)


def test_a_paired_comparison_sees_a_small_steady_lead_and_doubts_a_lucky_one():
    base = [index % 10 / 10 for index in range(50)]
    steady, lucky = [value + 0.01 for value in base], [base[0] + 0.5, *base[1:]]
    shares = [Score.mean_of(each, "").win_rate_against(Score.mean_of(base, "")) for each in (steady, lucky)]
    assert shares[0] == 1 and shares[1] < 0.7
