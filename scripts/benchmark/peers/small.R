# The small jobs as an analyst would script them: Rscript small.R jobs.csv
library(data.table)

descend <- function(x, y, rate, steps) {
  tuned <- is.na(rate)
  center <- if (tuned) mean(x) else 0
  std_dev <- if (tuned) sqrt(mean((x - center)^2)) else 1
  design <- cbind(1, (x - center) / std_dev)
  scale <- (if (tuned) 1 else rate) / length(x)
  theta <- c(0, 0)
  costs <- NULL
  for (step in seq_len(steps)) {
    error <- design %*% theta - y
    change <- scale * crossprod(design, error)
    theta <- theta - change
    if (bitwAnd(step, step - 1L) == 0L) costs <- rbind(costs, c(step, mean(error^2) / 2))
    if (tuned && max(abs(change)) < 1e-10) break
  }
  list(theta = c(theta[1] - theta[2] * center / std_dev, theta[2] / std_dev), costs = costs)
}

jobs <- fread(commandArgs(TRUE)[1])
tables <- sapply(unique(jobs$file), fread, simplify = FALSE)
report <- character()
for (i in seq_len(nrow(jobs))) {
  job <- jobs[i]
  x <- as.numeric(tables[[job$file]][[job$x]])
  y <- as.numeric(tables[[job$file]][[job$y]])
  if (job$log_y) y <- log(y)
  model <- lm(y ~ x)
  descent <- descend(x, y, job$rate, job$steps)
  directory <- file.path("results", job$name)
  dir.create(directory, recursive = TRUE)
  fwrite(data.table(estimate = coef(model), descent_estimate = descent$theta), file.path(directory, "coefficients.csv"))

  png(file.path(directory, "fit.png"), 1680, 910, res = 200)
  par(mfrow = c(1, 3))
  plot(x, y, xlab = job$x, ylab = job$y)
  abline(coef(model)[1], if (is.na(coef(model)[2])) 0 else coef(model)[2])
  abline(descent$theta, lty = 2)
  hist(x)
  hist(y)
  dev.off()
  png(file.path(directory, "diagnostics.png"), 1680, 630, res = 200)
  par(mfrow = c(1, 3))
  plot(fitted(model), resid(model))
  qqnorm(rstandard(model))
  plot(hatvalues(model), rstandard(model))
  dev.off()
  png(file.path(directory, "descent.png"), 1680, 690, res = 200)
  plot(descent$costs, log = "x", type = "l", xlab = "step", ylab = "cost")
  dev.off()
  report <- c(report, paste("##", job$name), "```", capture.output(summary(model)), "```")
}
writeLines(report, "results/report.md")
