# Writes cox_{data,tests}.tsv: Cox regression with tied times. Run in this directory, with survival 3.5.3.
library(survival)
set.seed(1)
n <- 80
data <- data.frame(y = round(rnorm(n), 3), age = round(rnorm(n, 50, 10)), study = rep(c("a", "b"), n / 2))
data$time <- ceiling(10 * rexp(n, exp(0.5 * data$y + 0.03 * (data$age - 50) + (data$study == "b"))))
data$event <- rbinom(n, 1, 0.7)
formulas <- c(plain = "y", adjusted = "y + age + study", stratified = "y + age + strata(study)")
tests <- do.call(rbind, lapply(names(formulas), function(name) {
  model <- coxph(reformulate(formulas[[name]], "Surv(time, event)"), data)
  limits <- confint(model)["y", ]
  data.frame(name, estimate = coef(model)[["y"]], lower = limits[[1]], upper = limits[[2]],
             p_value = coef(summary(model))["y", "Pr(>|z|)"])
}))
write.table(data, "cox_data.tsv", sep = "\t", quote = FALSE, row.names = FALSE)
write.table(tests, "cox_tests.tsv", sep = "\t", quote = FALSE, row.names = FALSE)
