# Coefficients, HC3, Cook's distance and leave-one-out error of y on all other columns: Rscript large.R FILE
library(data.table)
setDTthreads(0)

data <- fread(commandArgs(TRUE)[1])
x <- cbind(1, as.matrix(data[, -"y"]))
model <- .lm.fit(x, data$y)
bread <- chol2inv(model$qr[seq_len(ncol(x)), ])
leverage <- rowSums((x %*% bread) * x)
deleted <- model$residuals / (1 - leverage)
variance <- sum(model$residuals^2) / (nrow(x) - ncol(x))
dir.create("results/large", recursive = TRUE)
fwrite(
  data.table(
    estimate = model$coefficients,
    std_error = sqrt(diag(bread %*% crossprod(x * deleted) %*% bread)),
    max_cooks_distance = max(deleted^2 * leverage) / (ncol(x) * variance),
    loo_rmse = sqrt(mean(deleted^2))
  ),
  "results/large/coefficients.csv"
)
