"""What judging an output takes, whatever the operation. Read it in this order.

judgement.py, steps.py   the result, and the narrow steps that it can name
passing.py               the one rule for what passes
operation.py             what an operation gives to the packages below
deviation.py             an output beside its exact value
comparison.py, slopes.py whether its error is like that of simulated kernels, and whether it follows a pattern
places.py                where the error sits
thresholds.py            every number that decides a verdict, with its reason
wording.py               the sentence for each reason
"""
