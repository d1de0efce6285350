# yaml-language-server: $schema=docs/config.schema.json
#
# The example project. `snakemake` builds results/report.html from it. To add a regression, add an entry
# under `regressions`. Every key is in docs/config.md.
#
# The studies follow the 2014 blog post "Linear Regression in Clojure, Part I" and the linear regression
# lesson of the UCI Data Science Initiative's predictive modelling course.
title: Goals, hits and salaries
formats: [docx]

notes: |
  A line predicts $\hat y = a + bx$. Its **cost** is half the mean squared miss over the $m$ rows:

  $$J=\frac{1}{2m}\sum_i(\hat y_i-y_i)^2$$

  The **gradient** says how the cost changes with each coefficient. **Gradient descent** starts anywhere, and keeps
  stepping against it, scaled by the **learning rate** $\alpha$:

  $$a\leftarrow a-\frac{\alpha}{m}\sum_i(\hat y_i-y_i)$$

  $$b\leftarrow b-\frac{\alpha}{m}\sum_i(\hat y_i-y_i)x_i$$

  At the bottom the gradient is zero, which gives the **normal equations**, $X^\top X\beta=X^\top y$. Least squares
  (OLS) solves them at once. Each regression here is fitted both ways.

# Folders searched for a download before the network. A missing one is passed over.
mirrors: [../shared/data]

datasets:
  epl:
    path: data/epl_standings.csv
    filter: played == 38 and year <= 2013  # earlier seasons had 42 games
    label: [team, season]
    entity: team
    time: year
    derive: {last_points: lag(points), last_played: lag(played), relegated: rank >= 18}
    names: {last_points: last season's points, goals_for: goals scored, goals_against: goals conceded, played: games played, relegated: relegation}
    units: {points: points, goals_for: goals, goals_against: goals, wins: wins}
    credit: Premier League results from football-data.co.uk, through datasets/football-datasets (PDDL).
  baseball:
    url: https://raw.githubusercontent.com/UCIDataScienceInitiative/PredictiveModeling_withPython/068bebf5b53fda7db197e506d4ed9ea3a265a7c4/data/baseball.dat.txt
    sha256: 3c82b217533890302f85f1b1fe8f051b594afd91d9e5e056662da8cf623733af
    optional: true  # if it cannot be had, its regressions are listed as not run
    label: Name
    names:
      {Salary: salary, AVG: batting average, OBP: on-base percentage, Runs: runs, Hits: hits, HR: home runs,
       RBI: runs batted in, Walks: walks, SB: stolen bases, free agency eligibility: free agency,
       arbitration eligibility: arbitration}
    units: {Salary: "$1,000s", Hits: hits}
    credit: Watnik (1998), "Pay for Play", Journal of Statistics Education 6(2). 1992 salaries, 1991 performance.
  ten_points:
    simulate: {rows: 10, intercept: 1, slopes: [0.5], noise: 1, seed: 33}
  wave:
    simulate: {rows: 120, slopes: [0], noise: 0.3, seed: 4}
    derive: {height: sin(2 * x) + y}  # y is pure noise
  # Two batches from one process, in which only five of a hundred predictors matter.
  old_batch:
    simulate: &batch {rows: 400, predictors: 100, slopes: [1, -0.8, 0.6, -0.4, 0.2], noise: 1, seed: 1}
  new_batch:
    simulate: {<<: *batch, seed: 2}

regressions:
  # Football. Descent starts at zero and takes a million small steps on the columns as they are.
  goals_points:
    question: Do goals win points?
    <<: &league {dataset: epl, chapter: Football, errors: {cluster: team}}  # a club's seasons resemble each other
    x: goals_for
    y: points
    focus: goals_for
    descent: &million_steps {learning_rate: 1e-4, iterations: 1000000}
    predict: [{goals_for: 86}, {goals_for: 64}]
    explain: {from: {team: Man United, year: 2012}, to: {team: Man United, year: 2013}}
    notes: |
      Look at the data first: the cloud rises steadily, so a line is a fair start. A typical club lies {{ sigma | 1 }} points
      off the line, so United's unexplained part is ordinary luck. Its fall was goals.
  wins_points:
    question: "A sure relation: how many points is a win worth?"
    <<: *league
    x: wins
    y: points
    descent: *million_steps
    focus: wins
    predict: [{wins: 0}, {wins: 10}, {wins: 20}, {wins: 25}]
    notes: |
      The rules give 3, so why {{ coefficients.wins.estimate | 2 }}? Clubs that win more have fewer games left to
      draw, and this line charges the lost draws to the wins.
  played_rank:
    question: "No relation: does rank go with games played?"
    <<: *league
    x: played
    y: rank
    descent: *million_steps
    focus: played
    predict: [{played: 38}]

  # Baseball. Descent starts near the answer and stops on a tolerance.
  salary_hits:
    question: Do hits earn money?
    dataset: baseball
    chapter: Baseball
    x: Hits
    y: log(Salary)
    descent: {loss: mse, learning_rate: 1e-5, tolerance: 1e-8, start: {Intercept: 5.13, Hits: 0.015}}
    check: [statsmodels, sklearn]
    notes: |
      Correlation is not cause. Established players bat more often and also have better contracts, so hits and pay
      would rise together even if no club paid for a hit.
  salary_freedom:
    question: Are players paid more when they are free to leave?
    dataset: baseball
    chapter: Baseball
    formula: log(Salary) ~ `free agency eligibility` + `arbitration eligibility` + Hits
    focus: free agency eligibility
  batting:
    question: Which batting figure goes most with pay?
    dataset: baseball
    chapter: Baseball
    each_x: [AVG, OBP, Runs, Hits, HR, RBI, Walks, SB]
    y: log(Salary)

  wins_draws_points:
    question: Is a win worth three points once draws are counted?
    <<: *league
    chapter: More on football
    x: [wins, draws]
    y: points
    tests: wins = 3
    notes: |
      The fit would be exact but for two deductions: Middlesbrough lost points in 1996-97, and Portsmouth in 2009-10.
  attack_defence:
    question: Do goals conceded matter as much as goals scored?
    <<: *league
    chapter: More on football
    x: [goals_for, goals_against]
    y: points
    tests: goals_for = -goals_against
  last_season:
    question: Does last season predict this one?
    <<: *league
    chapter: More on football
    x: last_points
    y: points
    filter: &after_38_games last_played == 38
    validate: {holdout: year >= 2009}
    notes: A promoted club has no last season in this league, and so is left out.
  relegation:
    question: Does last season foretell relegation?
    <<: *league
    chapter: More on football
    x: last_points
    y: relegated
    filter: *after_38_games
    family: logit
    focus: {last_points: {from: 40, to: 60}}
    notes: No formula gives these coefficients. Newton's method and descent both have to search.

  # Lessons.
  residuals:
    question: Can ten noisy points find a slope of 0.5?
    dataset: ten_points
    chapter: Fitting and predicting
    x: x
    y: y
    notes: A **residual** is a point's height above the line. Least squares makes their squares add up to the least.
  learning_rates:
    question: How much does descent depend on its rate and method?
    <<: *league
    chapter: Gradient descent
    x: goals_for
    y: points
    notes: |
      Where the cost has curvature $c$, a step multiplies the distance from the bottom by $1-\alpha c$. Above
      $\alpha=1/c$ it overshoots, and descent oscillates. Above $2/c$, here {{ descent.largest_stable_rate }}, each swing
      is wider than the last.
    descent:
      learning_rate: 6e-4
      tolerance: 1e-11
      compare:
        - {learning_rate: 1e-6, iterations: 1000000}  # too slow
        - {learning_rate: 8e-4}  # too fast
        - {method: momentum, learning_rate: 1e-3}
        - {method: newton, learning_rate: 1}
        - line_search
        - fixed
  polynomial:
    question: How well does a cubic predict a wave?
    dataset: wave
    chapter: Fitting and predicting
    x: [x, x^2, x^3]
    y: height
    validate: {folds: 10}
    notes: A model need only be linear in its coefficients, so powers of $x$ can bend the line.
  sine:
    question: And how well does a sine?
    dataset: wave
    chapter: Fitting and predicting
    x: sin(2 * x)
    y: height
    validate: {folds: 10}
    notes: One term of the right shape beats three of the wrong one.
  overfitting:
    question: Can a good fit predict badly?
    dataset: old_batch
    chapter: Fitting and predicting
    formula: y ~ .
    validate: {test: new_batch}
    notes: With {{ rank }} coefficients for {{ n }} rows, the fit learns their noise too.
  lasso:
    question: Does the lasso cure it?
    dataset: old_batch
    chapter: Fitting and predicting
    formula: y ~ .
    penalty: lasso
    validate: {test: new_batch}
    notes: On the same new rows, the plain fit missed by {{ overfitting.validation.test_rmse }}.

comparisons:
  attack_or_both:
    question: Does defence add to what attack explains?
    chapter: More on football
    regressions: [goals_points, attack_defence]
  hits_or_contracts:
    question: Do contracts add to what hits explain?
    regressions: [salary_hits, salary_freedom]
    stars: true

landscapes:
  two_peaks:
    question: Where does descent go wrong?
    # 0.3 N(3, variance 1) + 0.7 N(-1, variance 0.5)
    function: &mixture 0.3 * exp(-(x - 3)^2 / 2) / sqrt(2 * pi) + 0.7 * exp(-(x + 1)^2) / sqrt(pi)
    chapter: Gradient descent
    goal: maximise
    range: [-5, 13]
    starts: [0, 3.25, 12]
    rates: [0.1, 1, 5]
    notes: A gradient knows only the ground nearby. It leads to the nearest peak, and on a flat it leads nowhere.
  remedies:
    question: Do adaptive steps and Newton's method help?
    function: *mixture
    chapter: Gradient descent
    goal: maximise
    range: [-5, 13]
    starts: [0, 3.25, 12]
    rates: 5
    methods: [line_search, newton]
    notes: They cure a bad rate, but not a bad start.
