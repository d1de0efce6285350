# One model, as a skilled R user would fit it: Rscript models.R MODEL FILE
suppressMessages(library(data.table))
arguments <- commandArgs(trailingOnly = TRUE)
setDTthreads(2)
table <- fread(arguments[2])
predictors <- grep("^x", names(table), value = TRUE)
terms <- paste("y ~", paste(predictors, collapse = " + "))

if (arguments[1] == "lasso") {
  suppressMessages(library(glmnet))
  x <- as.matrix(table[, ..predictors])
  fit <- cv.glmnet(x, table$y, nfolds = 10)
  coefficient_table <- data.table(estimate = as.numeric(coef(fit, s = "lambda.min")))
} else {
  suppressMessages(library(fixest))
  setFixest_nthreads(2)
  fit <- switch(arguments[1],
    panel = feols(as.formula(paste(terms, "| worker + firm + year")), table, cluster = ~firm, fixef.rm = "none"),
    event = feols(y ~ sunab(nafill(adopted, fill = 10000), year) + x1 | entity + year, table, cluster = ~entity),
    logit = feglm(as.formula(terms), table, family = "logit", vcov = "iid"),
    poisson = fepois(as.formula(paste(terms, "| shop + week")), table, cluster = ~shop),
    instruments = feols(y ~ x2 + x3 + x4 + x5 | x1 ~ z, table, vcov = "hetero"),
    spline = feols(y ~ splines::ns(x1, 6) + x2 + x3 + x4 + x5, table, vcov = "hetero"),
    linear = feols(as.formula(terms), table, vcov = "hetero")
  )
  coefficient_table <- data.table(estimate = coef(fit), std_error = se(fit))
  if (arguments[1] == "linear") setnames(coefficient_table, "std_error", "hc1")
  if (arguments[1] == "logit") setnames(coefficient_table, "std_error", "classical_std_error")
}
dir.create("results/large", recursive = TRUE)
fwrite(coefficient_table, "results/large/coefficients.csv")
